"""What macOS's loader will ask of the cross-built wheels, checked without running them."""

import hashlib
import re
import struct
from pathlib import Path
from types import SimpleNamespace

import lief
import pytest

from support.wheels import ENTRY_POINTS, ROOT, unpack_wheel

pytestmark = pytest.mark.macos_wheels

SDK = ROOT / "target/macos-toolchain/sdk/usr/lib"
PROVIDER = "libonnxruntime_mlx_ep.dylib"
SYSTEM = ("/usr/lib/", "/System/Library/Frameworks/")
# A wheel's tag cannot name a minor version, and MLX's newest kernels need 26.2.
OLDEST_MACOS = {"macos14": [14, 0, 0], "macos26": [26, 2, 0]}


@pytest.fixture(scope="module", params=OLDEST_MACOS)
def wheel(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    file, metadata = unpack_wheel(request.param, folder)
    lib = folder / "ort_mlx/lib"
    binaries = {path: lief.parse(path) for path in folder.rglob("*.dylib")}
    assert {lib / PROVIDER, lib / "mlx/libmlx_ort.dylib"} <= binaries.keys()
    return SimpleNamespace(variant=request.param, file=file, metadata=metadata, lib=lib, binaries=binaries)


def dependencies(binary):
    return [one.name for one in binary.libraries if one.command != lief.MachO.LoadCommand.TYPE.ID_DYLIB]


def exports(binary):
    table = binary.dyld_exports_trie or binary.dyld_info
    return {export.symbol.name for export in table.exports}


def locate(name, loader, binary):
    """The file that dyld finds for an install name, or None."""
    names = [name.replace("@rpath", one.path) for one in binary.rpaths] if "@rpath" in name else [name]
    paths = (Path(one.replace("@loader_path", str(loader.parent))) for one in names)
    return next((path for path in paths if path.is_file()), None)


def test_every_library_is_the_systems_or_found_by_a_relative_path(wheel):
    reached = {wheel.lib / PROVIDER}
    for path, binary in wheel.binaries.items():
        assert all(one.path.startswith("@loader_path") for one in binary.rpaths)
        assert binary.get(lief.MachO.LoadCommand.TYPE.ID_DYLIB).name == f"@rpath/{path.name}"
        for name in dependencies(binary):
            if not name.startswith(SYSTEM):
                assert name.startswith(("@rpath/", "@loader_path/"))
                reached.add(locate(name, path, binary))
    assert reached == wheel.binaries.keys()


def test_every_symbol_resolves(wheel):
    system = {
        "/usr/lib/libSystem.B.dylib": set(re.findall(r"[\w$]+", (SDK / "libSystem.tbd").read_text())),
        "/usr/lib/libc++.1.dylib": exports(lief.parse(SDK / "libc++.dylib")),
    }
    ours = {path: exports(binary) for path, binary in wheel.binaries.items()}
    anywhere = set().union(*system.values(), *ours.values())
    checked = set()
    for path, binary in wheel.binaries.items():
        names = dependencies(binary)
        for binding in binary.bindings:
            symbol = binding.symbol.name
            ordinal = binding.library_ordinal
            source = names[ordinal - 1] if ordinal > 0 else None
            if source and not source.startswith(SYSTEM):
                assert symbol in ours[locate(source, path, binary)]
            elif path.name != PROVIDER:
                continue  # Apple linked MLX against the real system libraries.
            elif source:
                assert symbol in system[source]
            else:
                assert symbol in anywhere
            checked.add(source)
    assert checked >= {"@rpath/libmlx_ort.dylib", *system}


def test_the_provider_shares_the_systems_cxx_runtime(wheel):
    provider = wheel.binaries[wheel.lib / PROVIDER]
    sources = {one.symbol.name: one.library.name for one in provider.bindings if one.has_library}
    for symbol in ("___cxa_throw", "___gxx_personality_v0", "__ZTISt9exception"):
        assert sources[symbol] == "/usr/lib/libc++.1.dylib"


def test_only_the_entry_points_are_exported(wheel):
    assert exports(wheel.binaries[wheel.lib / PROVIDER]) == {f"_{name}" for name in ENTRY_POINTS}


def test_ad_hoc_signatures_cover_every_page(wheel):
    for path, binary in wheel.binaries.items():
        data = path.read_bytes()
        signature = binary.code_signature
        assert signature.data_offset + signature.data_size == len(data)
        blob = data[signature.data_offset :]
        magic, _, count = struct.unpack_from(">3I", blob)
        assert magic == 0xFADE0CC0
        directory = blob[dict(struct.iter_unpack(">2I", blob[12 : 12 + 8 * count]))[0] :]
        magic, _, _, flags, start, _, _, pages, limit, size, kind, _, shift = struct.unpack_from(
            ">9I4B", directory
        )
        ad_hoc = 2
        sha256 = 2
        assert (magic, flags & ad_hoc, kind, limit) == (0xFADE0C02, ad_hoc, sha256, signature.data_offset)
        code = data[:limit]
        page = 1 << shift
        hashes = b"".join(hashlib.sha256(code[at : at + page]).digest() for at in range(0, limit, page))
        assert directory[start : start + pages * size] == hashes, path.name


def test_the_kernels_lie_beside_mlx(wheel):
    kernels = (wheel.lib / "mlx/mlx.metallib").read_bytes()
    assert kernels.startswith(b"MTLB")
    assert (b"steel_gemm_fused_nax" in kernels) == (wheel.variant == "macos26")


def test_the_tag_agrees_with_the_binaries(wheel):
    oldest = OLDEST_MACOS[wheel.variant]
    tag = f"py3-none-macosx_{oldest[0]}_0_arm64"
    assert wheel.file.name.endswith(f"-{tag}.whl")
    assert f"Tag: {tag}" in wheel.metadata.read_text("WHEEL").splitlines()
    assert max(list(binary.build_version.minos) for binary in wheel.binaries.values()) == oldest
    for binary in wheel.binaries.values():
        assert binary.header.cpu_type == lief.MachO.Header.CPU_TYPE.ARM64
        assert binary.build_version.platform == lief.MachO.BuildVersion.PLATFORMS.MACOS
    assert list(wheel.lib.rglob("*.so*")) == []


def test_string_tables_are_aligned_as_macos_27_requires(wheel):
    for path, binary in wheel.binaries.items():
        assert binary.symbol_command.strings_offset % 8 == 0, path.name
