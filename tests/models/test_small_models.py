"""MiniLM, which is small enough to fetch for every test run, and a ResNet-18 with random weights."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

from support.harness import counting, cpu_session, in_new_process, measured, mlx_session, parse, rand, tokens


@pytest.fixture(scope="module")
def minilm():
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def relative_error(session, reference, feed):
    got, want = session.run(None, feed)[0], reference.run(None, feed)[0]
    assert got.shape == want.shape
    return np.abs(got - want).max() / np.abs(want).max()


def test_minilm_gives_the_cpu_providers_answer(minilm, device):
    session, reference = mlx_session(minilm, device), cpu_session(minilm)
    for batch in (1, 4):
        for length in (1, 2, 7, 33, 128, 256):
            assert relative_error(session, reference, tokens(batch, length)) < 1e-4


def test_minilm_takes_the_fused_path(minilm, capfd):
    session = mlx_session(minilm, "cpu_as_gpu", verbose=1)
    assert "rewrites: [attention x6, gelu x6, layer norm x13, linear x36]" in capfd.readouterr().err
    with counting() as work:
        session.run(None, tokens(2, 16))
    # A layer: six matmuls, attention, a reshape, GELU, two sums and two norms.
    assert (work["kernels"], work["read_backs"]) == (6 * 13 + 10, 0)


def test_threads_sharing_a_session_get_their_own_answers(minilm, device):
    session, reference = mlx_session(minilm, device), cpu_session(minilm)
    with ThreadPoolExecutor(8) as pool:
        errors = pool.map(lambda length: relative_error(session, reference, tokens(2, length)), range(3, 27))
        assert max(errors) < 1e-4


def test_minilm_keeps_to_its_planned_peak_under_a_memory_limit(minilm, device, tmp_path):
    run = f"""
        session = mlx_session({minilm!r}, {device!r}, verbose=1)
        weights = ort_mlx.memory_stats()["active_bytes"]
        ort_mlx.reset_peak_memory()
        for _ in range(2):
            np.save(os.environ["ANSWER"], session.run(None, tokens(8, 256))[0])
        print(weights, ort_mlx.memory_stats()["peak_bytes"])
    """
    free = in_new_process(run, {"ANSWER": str(tmp_path / "free")})
    planned = int(re.search(r"memory plan: peak (\d+)", free.stderr)[1])
    limit = int(free.stdout.split()[0]) + 3 * planned // 2
    limited = in_new_process(
        run, {"ANSWER": str(tmp_path / "limited"), "ONNXRUNTIME_EP_MLX_MEMORY_LIMIT_BYTES": str(limit)}
    )
    weights, peak = map(int, limited.stdout.split())
    print(f"planned {planned}, measured {peak - weights}")
    assert weights + planned / 1.5 <= peak <= limit
    np.testing.assert_array_equal(np.load(tmp_path / "limited.npy"), np.load(tmp_path / "free.npy"))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_varied_lengths_do_not_pile_up(minilm, device):
    growth = measured(f"""
        session = mlx_session({minilm!r}, {device!r})
        session.run(None, tokens(1, 8))
        idle = resident_bytes()
        for length in np.random.default_rng(0).permutation(250):
            session.run(None, tokens(1, int(length) + 4))
        print(resident_bytes(peak=True) - idle)
    """)
    print(f"grew by {growth >> 20} MiB")
    assert growth <= 48 << 20


def resnet18():
    weights, lines = {}, []

    def conv(x, inputs, outputs, size, stride):
        name = f"c{len(lines)}"
        weights[f"{name}w"] = rand(outputs, inputs, size, size, seed=len(lines)) / (size * inputs**0.5)
        weights[f"{name}b"] = rand(outputs, seed=len(lines))
        lines.append(
            f"{name} = Conv<strides = [{stride}, {stride}], pads = {[size // 2] * 4}>({x}, {name}w, {name}b)"
        )
        return name

    def then(call):
        lines.append(f"v{len(lines)} = {call}")
        return f"v{len(lines) - 1}"

    stem = then(f"Relu({conv('image', 3, 64, 7, 2)})")
    x, width = then(f"MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>({stem})"), 64
    for outputs in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = outputs // width
        branch = conv(then(f"Relu({conv(x, width, outputs, 3, stride)})"), outputs, outputs, 3, 1)
        total = then(f"Add({branch}, {x if stride == 1 else conv(x, width, outputs, 1, stride)})")
        x, width = then(f"Relu({total})"), outputs
    features = then(f"Flatten({then(f'GlobalAveragePool({x})')})")
    body = "\n".join([*lines, f"y = Gemm<transB = 1>({features}, w, b)"])
    return parse(
        f"g (float[N, 3, H, W] image) => (float[N, 10] y) {{ {body} }}",
        17,
        w=rand(10, 512),
        b=rand(10),
        **weights,
    )


def test_a_resnet_gives_the_cpu_providers_answer(device):
    model = resnet18()
    session, reference = mlx_session(model, device), cpu_session(model)
    for shape in [(1, 3, 224, 224), (2, 3, 65, 40)]:
        assert relative_error(session, reference, {"image": rand(*shape)}) < 1e-4
