import ctypes
import subprocess
from pathlib import Path

import onnxruntime as ort

import ort_mlx
from harness import BACKEND, MLX, in_new_process, parse, placement, rand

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
    include, library = Path(__file__).parents[2] / "include", Path(ort_mlx.get_library_path())
    command = ["cc", "-Wall", "-Werror", "-I", include, "stats.c", library, f"-Wl,-rpath,{library.parent}"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert subprocess.check_output([tmp_path / "a.out"], text=True) == f"{MLX} 0 0 kernels"
