import ctypes
import subprocess
from pathlib import Path

import onnxruntime as ort
import pytest

import ort_mlx
from support.harness import BACKEND, MLX, check, cpu_session, in_new_process, parse, placement, rand

RELU = 'parse("g (float[N] x) => (float[N] y) { y = Relu(x) }")'


def test_the_package_names_its_provider_and_library():
    assert (
        ort_mlx.get_ep_names() == [ort_mlx.get_ep_name()] == [ort_mlx.ep_name()] == ["MLXExecutionProvider"]
    )
    assert Path(ort_mlx.get_library_path()).is_file()
    assert ort_mlx.library_path() == ort_mlx.get_library_path()


def test_registering_twice_leaves_one_device_that_matches_the_back_end():
    ort_mlx.register_execution_provider_library()
    (device,) = (device for device in ort.get_ep_devices() if device.ep_name == MLX)
    assert device.device.type.name == ("CPU" if BACKEND == "cpu" else "GPU")
    assert device.ep_metadata["version"] == ort_mlx.version()


def test_the_provider_can_be_chosen_by_name():
    options = ort.SessionOptions()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    model = parse("g (float[N] x) => (float[N] y) { y = Relu(x) }").SerializeToString()
    session = ort.InferenceSession(model, options, providers=[MLX], enable_fallback=False)
    assert placement(session) == (1, [])
    assert session.run(None, {"x": rand(9)})[0].min() == 0


def test_it_can_be_unregistered_and_registered_again_under_any_name():
    in_new_process(f"""
        name = MLX
        for again in ("first", "second"):
            check({RELU}, "cpu", {{"x": rand(3)}})
            ort.unregister_execution_provider_library(name)
            ort_mlx.register_execution_provider_library(name := again)
        check({RELU}, "cpu", {{"x": rand(3)}})
    """)


def test_it_is_silent_by_default():
    result = in_new_process(f'check({RELU}, "cpu", {{"x": rand(3)}})')
    assert "ort-mlx" not in result.stdout + result.stderr


def test_tf32_is_off_unless_the_user_turned_it_on():
    code = """
        import ctypes
        getenv = ctypes.CDLL(None).getenv
        getenv.restype = ctypes.c_char_p
        print(getenv(b"MLX_ENABLE_TF32").decode())
    """
    assert in_new_process(code).stdout == "0\n"
    assert in_new_process(code, {"MLX_ENABLE_TF32": "1"}).stdout == "1\n"


def test_it_does_not_link_onnx_runtime():
    assert not hasattr(ctypes.CDLL(ort_mlx.get_library_path()), "OrtGetApiBase")


def test_a_c_program_reads_memory_statistics_through_the_header(tmp_path):
    (tmp_path / "stats.c").write_text("""
        #include <stdio.h>
        #include "onnxruntime/mlx_provider.h"
        int main(void) {
          OrtMlxMemoryStats stats;
          const char* name;
          uint64_t value;
          if (OrtMlxResetPeakMemory() || OrtMlxGetMemoryStats(&stats)) return 1;
          if (OrtMlxGetCounter(0, &name, &value)) return 1;
          printf("%s %d %d %s", ORT_MLX_EP_NAME, (int)stats.peak_bytes, stats.memory_limit.is_set, name);
          return OrtMlxGetMemoryStats(NULL) == 0;
        }
    """)
    include = Path(__file__).parents[2] / "include"
    library = Path(ort_mlx.get_library_path())
    command = ["cc", "-Wall", "-Werror", "-I", include, "stats.c", library, f"-Wl,-rpath,{library.parent}"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert subprocess.check_output([tmp_path / "a.out"], text=True) == f"{MLX} 0 0 kernels"


@pytest.mark.parametrize("policy", ["PREFER_GPU", "MAX_PERFORMANCE", "PREFER_CPU", "DEFAULT"])
def test_a_gpu_build_is_chosen_by_the_gpu_policies_alone(policy):
    options = ort.SessionOptions()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    options.set_provider_selection_policy(getattr(ort.OrtExecutionProviderDevicePolicy, policy))
    model = parse("g (float[N] x) => (float[N] y) { y = Relu(x) }").SerializeToString()
    session = ort.InferenceSession(model, options, enable_fallback=False)
    # ONNX Runtime puts any other provider of the CPU before its own; docs/options.md says so.
    is_chosen = BACKEND == "cpu" or policy in ("PREFER_GPU", "MAX_PERFORMANCE")
    assert placement(session) == ((1, []) if is_chosen else (0, ["Relu"]))


def test_a_session_that_names_the_cpu_provider_stays_there():
    model = parse("g (float[N] x) => (float[N] y) { y = Relu(x) }")
    session = cpu_session(model, {"session.record_ep_graph_assignment_info": "1"})
    assert placement(session) == (0, ["Relu"])


def test_a_second_version_of_onnx_runtime_is_refused_by_name():
    """The second host is the first one's functions under another version."""
    (path,) = (Path(ort.__file__).parent / "capi").glob("libonnxruntime.*.*")
    runtime = ctypes.CDLL(str(path))
    runtime.OrtGetApiBase.restype = ctypes.POINTER(ctypes.c_void_p)
    get_api = runtime.OrtGetApiBase()[0]
    version = ctypes.create_string_buffer(b"1.99.0")
    get_version = ctypes.CFUNCTYPE(ctypes.c_void_p)(lambda: ctypes.addressof(version))
    host = (ctypes.c_void_p * 2)(get_api, ctypes.cast(get_version, ctypes.c_void_p))

    create = ctypes.CDLL(ort_mlx.get_library_path()).CreateEpFactories
    create.restype = ctypes.c_void_p
    factory = ctypes.c_void_p()
    count = ctypes.c_size_t()
    status = create(b"second", host, None, ctypes.byref(factory), ctypes.c_size_t(1), ctypes.byref(count))
    assert status and not factory

    table = ctypes.CFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.c_uint32)(get_api)(1)
    message = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_void_p)(table[2])(status).decode()
    assert f"ONNX Runtime {ort.__version__} in this process" in message and "ONNX Runtime 1.99.0" in message
    check(parse("g (float[N] x) => (float[N] y) { y = Relu(x) }"), "cpu", {"x": rand(3)})


@pytest.mark.skipif(BACKEND != "cuda", reason="only CUDA's GPUs can be hidden")
def test_a_gpu_build_without_a_gpu_names_the_cause_and_spares_other_sessions():
    code = f"""
        for device in ("auto", "gpu", "cpu"):
            with pytest.raises(Exception, match="needs a GPU for cuda.*no CUDA-capable device"):
                open_session({RELU}, device=device)
        options = ort.SessionOptions()
        options.set_provider_selection_policy(ort.OrtExecutionProviderDevicePolicy.PREFER_CPU)
        ort.InferenceSession({RELU}.SerializeToString(), options, enable_fallback=False)
    """
    in_new_process(code, {"CUDA_VISIBLE_DEVICES": ""})


@pytest.mark.skipif(BACKEND != "cuda", reason="only CUDA's kernels are kept on disk")
def test_compiled_kernels_are_kept_in_the_users_cache(tmp_path, monkeypatch):
    monkeypatch.delenv("MLX_PTX_CACHE_DIR", raising=False)
    code = """
        import ctypes
        assert not ctypes.CDLL(None).getenv(b"MLX_PTX_CACHE_DIR")
        check_op("gpu", "Gelu", [rand(5)])
    """
    in_new_process(code, {"XDG_CACHE_HOME": str(tmp_path)})
    assert len(list(tmp_path.glob("ort-mlx/cuda-kernels/mlx-0.32.2-sm_*/*.ptx"))) > 1
