"""MiniLM, which is small enough to fetch for every test run, and a ResNet-18 with random weights."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

from ort_mlx.cli.explain import suggested_limit
from support.harness import (
    assert_close,
    counting,
    cpu_session,
    in_new_process,
    measured,
    mlx_session,
    rand,
    tokens,
)
from support.vision import resnet18


@pytest.fixture(scope="module")
def minilm():
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def relative_error(session, reference, feed):
    got = session.run(None, feed)[0]
    want = reference.run(None, feed)[0]
    assert got.shape == want.shape
    return np.abs(got - want).max() / np.abs(want).max()


def test_minilm_gives_the_cpu_providers_answer(minilm, device):
    session = mlx_session(minilm, device)
    reference = cpu_session(minilm)
    for batch in (1, 4):
        for length in (1, 2, 7, 33, 128, 256):
            assert relative_error(session, reference, tokens(batch, length)) < 1e-4


def test_minilm_takes_the_fused_path(minilm, capfd):
    session = mlx_session(minilm, "cpu_as_gpu", verbose=1)
    assert "rewrites: [attention x6, gelu x6, layer norm x13, linear x36]" in capfd.readouterr().err
    with counting() as work:
        session.run(None, tokens(2, 16))
    # A layer: four matmuls, attention, a reshape, GELU, two sums and two norms.
    assert work["kernels"] <= 6 * 11 + 10
    assert work["read_backs"] == 0


def test_threads_sharing_a_session_get_their_own_answers(minilm, device):
    session = mlx_session(minilm, device)
    reference = cpu_session(minilm)
    with ThreadPoolExecutor(8) as pool:
        errors = pool.map(lambda length: relative_error(session, reference, tokens(2, length)), range(3, 27))
        assert max(errors) < 1e-4


def test_minilm_keeps_to_its_planned_peak_under_a_memory_limit(minilm, device, tmp_path):
    run = f"""
        session = mlx_session({minilm!r}, {device!r}, verbose=1)
        weights = ort_mlx.memory_stats()["active_bytes"]
        ort_mlx.reset_peak_memory()
        np.save(os.environ["ANSWER"], [session.run(None, tokens(8, 256))[0] for _ in range(2)])
        print(weights, ort_mlx.memory_stats()["peak_bytes"])
    """
    free = in_new_process(run, {"ANSWER": str(tmp_path / "free")})
    planned = int(re.search(r"memory plan: peak (\d+)", free.stderr)[1])
    limit = suggested_limit(int(free.stdout.split()[0]), planned)
    limited = in_new_process(
        run, {"ANSWER": str(tmp_path / "limited"), "ONNXRUNTIME_EP_MLX_MEMORY_LIMIT_BYTES": str(limit)}
    )
    weights, peak = map(int, limited.stdout.split())
    print(f"planned {planned}, measured {peak - weights}")
    # The plan has a buffer for each node, and the CPU fuses an activation into its product.
    assert planned / (2 if device == "cpu" else 1.5) <= peak - weights <= 1.2 * planned
    built, replayed = np.load(tmp_path / "limited.npy")
    np.testing.assert_array_equal(built, np.load(tmp_path / "free.npy")[0])
    # The limit changes which steps are replayed together, and a GPU rounds a fused kernel differently.
    assert_close([replayed], [np.load(tmp_path / "free.npy")[1]], 1e-4 if device == "gpu" else 0)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_varied_lengths_do_not_pile_up(minilm, device):
    growth = measured(f"""
        session = mlx_session({minilm!r}, {device!r})
        session.run(None, tokens(1, 8))
        idle = resident_bytes()
        for length in np.random.default_rng(0).permutation(250)[:60]:
            session.run(None, tokens(1, int(length) + 4))
        print(peak_resident_bytes() - idle)
    """)
    print(f"grew by {growth >> 20} MiB")
    assert growth <= 48 << 20


def test_a_resnet_gives_the_cpu_providers_answer(device):
    model = resnet18()
    session = mlx_session(model, device)
    reference = cpu_session(model)
    for shape in [(1, 3, 224, 224), (2, 3, 65, 40)]:
        assert relative_error(session, reference, {"image": rand(*shape)}) < 1e-4
