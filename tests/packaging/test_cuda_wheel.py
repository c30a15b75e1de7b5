"""The CUDA wheel beside the NVIDIA packages that it asks for, checked without running it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.wheels import unpack_wheel

pytestmark = pytest.mark.cuda_wheel


@pytest.fixture(scope="module")
def lib(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site-packages")
    _, metadata = unpack_wheel("cuda13", folder)
    nvidia = [name for name in metadata.requires if name.startswith("nvidia-")]
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--target", folder, *nvidia], check=True)
    return folder / "ort_mlx/lib"


def test_every_library_and_symbol_resolves_but_the_drivers(lib):
    ldd = ["ldd", "-r", lib / "libonnxruntime_mlx_ep.so"]
    report = subprocess.run(ldd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout
    found = dict(re.findall(r"(\S+) => (not found|\S+)", report))
    assert {name for name, path in found.items() if path == "not found"} <= {"libcuda.so.1"}
    assert Path(found["libmlx_ort.so"]).parent == lib
    for name in ("libcublasLt.so.13", "libcudnn.so.9", "libcufft.so.12", "libnccl.so.2", "libnvrtc.so.13"):
        assert Path(found[name]).resolve().is_relative_to(lib.parents[1] / "nvidia")
    missing = re.findall(r"undefined symbol: (\w+)", report)
    assert [name for name in missing if not re.match("cu[A-Z]", name)] == []


def test_headers_lie_where_mlx_looks_when_it_compiles_kernels(lib):
    for header in ("cccl/cuda/std/tuple", "cute/tensor.hpp", "cutlass/cutlass.h"):
        assert (lib.parent / "include" / header).is_file()
    for header in ("cuda_fp16.h", "crt/host_defines.h"):
        assert (lib.parents[1] / "nvidia/cu13/include" / header).is_file()
