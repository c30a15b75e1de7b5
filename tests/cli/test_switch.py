"""`enable()` and `ort-mlx run`, with each way that libraries have of making a session."""

import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime as ort
import pytest
from onnxruntime import InferenceSession

import ort_mlx
from support.harness import MLX, assert_close, counting, parse, rand

CPU = "CPUExecutionProvider"
LARGE = parse("g (float[N, 256] x) => (float[] y) { p = MatMul(x, w) y = Tanh(p) }", w=rand(256, 256) / 16)
SMALL = parse("g (float[1, 256] x) => (float[] y) { y = Tanh(x) }")
BYTES = LARGE.SerializeToString()
FEED = {"x": rand(1, 256)}


def kernels(session):
    with counting() as work:
        got = session.run(None, FEED)
    if session._model_bytes == BYTES:
        assert_close(got, [np.tanh(FEED["x"] @ (rand(256, 256) / 16))])
    return work["kernels"]


class Subclass(InferenceSession):
    def __init__(self, model):
        super().__init__(model, providers=[CPU])


def set_back_to_the_cpu():
    session = InferenceSession(BYTES)
    session.set_providers([CPU])
    return session


def with_a_provider_in_its_options():
    options = ort.SessionOptions()
    options.add_provider_for_devices([one for one in ort.get_ep_devices() if one.ep_name == CPU], {})
    return InferenceSession(BYTES, options)


def in_a_thread():
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(InferenceSession, BYTES, providers=[CPU]).result()


WAYS = {
    "no providers": lambda: ort.InferenceSession(BYTES),
    "the CPU provider": lambda: InferenceSession(BYTES, ort.SessionOptions(), [CPU]),
    "a tuple with options": lambda: InferenceSession(BYTES, providers=((CPU, {"arena_extend_strategy": 1}),)),
    "a list of options": lambda: InferenceSession(
        path_or_bytes=BYTES, providers=[CPU], provider_options=[{}]
    ),
    "MLX listed last": lambda: InferenceSession(BYTES, providers=[CPU, MLX]),
    "a subclass": lambda: Subclass(BYTES),
    "set_providers": set_back_to_the_cpu,
    "a provider in its options": with_a_provider_in_its_options,
    "a thread": in_a_thread,
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("way", WAYS)
def test_each_way_of_making_a_session_gets_mlx(way):
    with ort_mlx.enabled():
        session = WAYS[way]()
    assert session.get_providers()[0] == MLX and kernels(session) > 0


def test_the_switch_goes_on_and_off_and_leaves_no_trace():
    environment = dict(os.environ)
    options = ort.SessionOptions()
    ort_mlx.enable()
    try:
        first = InferenceSession(BYTES, options)
        with pytest.raises(KeyError), ort_mlx.enabled({"exclude": ["MatMul", "Tanh"]}):
            assert kernels(InferenceSession(BYTES)) == 0
            raise KeyError
        assert kernels(InferenceSession(BYTES)) > 0
    finally:
        ort_mlx.disable()
    assert InferenceSession(BYTES, options).get_providers() == [CPU]
    assert kernels(first) > 0 and dict(os.environ) == environment


def test_claim_is_worthwhile_unless_anyone_chose(monkeypatch):
    small = SMALL.SerializeToString()
    configured = ort.SessionOptions()
    configured.add_session_config_entry("ep.mlx.claim", "all")
    appended = ort.SessionOptions()
    ort_mlx.append_to_session_options(appended)
    with ort_mlx.enabled({"claim": "all"}):
        assert kernels(InferenceSession(small)) == 1
    with ort_mlx.enabled():
        assert kernels(InferenceSession(small)) == 0
        assert kernels(InferenceSession(small, configured)) == 1
        assert kernels(InferenceSession(small, appended)) == 1
        assert kernels(InferenceSession(small, providers=[(MLX, {"claim": "all"})])) == 1
        monkeypatch.setenv("ONNXRUNTIME_EP_MLX_CLAIM", "all")
        assert kernels(InferenceSession(small)) == 1


@pytest.mark.parametrize("cause", ["optimized_model_filepath", "DEVICE"])
def test_a_session_that_cannot_have_mlx_loads_as_asked_with_one_warning(cause, tmp_path, monkeypatch, capfd):
    options = ort.SessionOptions()
    if cause == "DEVICE":
        monkeypatch.setenv("ONNXRUNTIME_EP_MLX_DEVICE", "abacus")
    else:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    with ort_mlx.enabled(), pytest.warns(RuntimeWarning, match=f"loaded without MLX: [^/]*{cause}") as caught:
        session = InferenceSession(BYTES, options, providers=[CPU])
    assert [warning.filename for warning in caught] == [__file__] and capfd.readouterr() == ("", "")
    assert session.get_providers() == [CPU] and kernels(session) == 0
    assert cause == "DEVICE" or (tmp_path / "saved.onnx").exists()


@pytest.mark.filterwarnings("error")
def test_a_broken_model_fails_as_it_would_have():
    with ort_mlx.enabled(), pytest.raises(ort.capi.onnxruntime_pybind11_state.InvalidProtobuf):
        InferenceSession(b"not a model")


def test_a_bad_option_fails_at_once(command):
    with pytest.raises(ValueError, match=r'^device .* is "abacus"'):
        ort_mlx.enable({"device": "abacus"})
    assert InferenceSession(BYTES).get_providers() == [CPU]
    assert 'unknown option "colour"' in command("run", "--option", "colour=red", "app.py", status=2)
    assert "needs a script" in command("run", status=2)


def test_the_vendor_is_the_one_that_onnx_runtime_reports():
    assert [one.ep_vendor for one in ort.get_ep_devices() if one.ep_name == MLX] == [ort_mlx.vendor()]


WORK = """
import multiprocessing, sys

def work(name="large.onnx", runs=2):
    import numpy, onnxruntime
    session = onnxruntime.InferenceSession(name, providers=["CPUExecutionProvider"])
    for _ in range(runs):
        session.run(None, {"x": numpy.ones((1, 256), "float32")})
    return session.get_providers()[0]
"""


@pytest.fixture
def python(folder):
    """Writes app.py beside two models, and runs Python there."""
    (folder / "large.onnx").write_bytes(BYTES)
    (folder / "small.onnx").write_bytes(SMALL.SerializeToString())

    def python(code, *words, status=0):
        (folder / "app.py").write_text(WORK + textwrap.dedent(code))
        result = subprocess.run(
            [sys.executable, *words], cwd=folder, capture_output=True, text=True, timeout=120
        )
        assert result.returncode == status, result.stdout + result.stderr
        return result.stdout.splitlines(), result.stderr.splitlines()

    return python


def test_a_parent_that_only_enables_leaves_mlx_to_its_workers(python):
    code = """
        if __name__ == "__main__":
            import ort_mlx
            ort_mlx.enable()
            assert "onnxruntime" not in sys.modules
            for method in ("fork", "spawn"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    print(pool.apply(work))
            print(work())
    """
    assert python(code, "app.py") == ([MLX] * 3, [])


def test_a_session_from_before_a_fork_goes_on_without_mlx(python):
    code = """
        import numpy, onnxruntime, ort_mlx
        ort_mlx.enable()
        session = onnxruntime.InferenceSession("large.onnx", providers=["CPUExecutionProvider"])

        def answer():
            return session.run(None, {"x": numpy.ones((1, 256), "float32")})[0], session.get_providers()[0]

        with multiprocessing.get_context("fork").Pool(1) as pool:
            answers = [pool.apply(answer), pool.apply(answer), answer()]
        numpy.testing.assert_allclose(answers[0][0], answers[2][0], atol=1e-5)
        print(*(provider for _, provider in answers))
    """
    out, err = python(code, "app.py")
    assert out == [f"{CPU} {CPU} {MLX}"]
    assert sum("loaded without MLX: MLX does not survive fork" in line for line in err) == 1


def test_run_keeps_arguments_and_status_and_reports_each_model_of_each_process(python):
    code = """
        if __name__ == "__main__":
            print(sys.argv)
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                pool.apply(work)
            work()
            work("small.onnx", 1)
            sys.exit(7)
    """
    out, err = python(code, "-m", "ort_mlx.cli", "run", "app.py", "--option", "-m", "--", "é", status=7)
    assert out == [str(["app.py", "--option", "-m", "--", "é"])]
    assert sorted(err) == [
        "ort-mlx: mes modèles/large.onnx: 2 of 2 nodes on MLX (100%), 4 runs",
        "ort-mlx: mes modèles/small.onnx: 0 of 1 node on MLX (0%), 1 run",
    ]


def test_run_takes_a_module_and_options_and_keeps_another_sitecustomize(python, folder, monkeypatch):
    (folder / "site").mkdir()
    (folder / "site/sitecustomize.py").write_text("WHOSE = 'theirs'")
    monkeypatch.setenv("PYTHONPATH", str(folder / "site"), prepend=os.pathsep)
    code = "import sitecustomize; print(sitecustomize.WHOSE, sys.argv[1:]); work('small.onnx'); 1 / 0"
    words = "-m", "ort_mlx.cli", "run", "--option", "claim=all", "-m", "app", "-h", "--", "x"
    out, err = python(code, *words, status=1)
    assert out == ["theirs ['-h', '--', 'x']"]
    assert err[-2:] == [
        "ZeroDivisionError: division by zero",
        "ort-mlx: mes modèles/small.onnx: 1 of 1 node on MLX (100%), 2 runs",
    ]
