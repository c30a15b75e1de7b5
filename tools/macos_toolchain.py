"""Assembles a toolchain that builds for macOS arm64 on Linux, without Apple's SDK.

Rust and its linker come from conda-forge; clang, the C headers and libSystem's symbols from Zig.
MLX passes C++ objects and exceptions to us, so we must share the system's libc++ with it, where
Zig would link a private one. conda-forge's libc++ 16, the version in macOS 14, stands in for the
system's while linking, and is not shipped.
"""

import os
import shlex
import shutil
from pathlib import Path

from stage_mlx import install, macho_tools, run

TARGET = "aarch64-apple-darwin"
RUST = "1.96.0"
HOST = "x86_64-unknown-linux-gnu"


def conda(prefix: Path, *arguments: str) -> None:
    run("micromamba", "create", "-q", "-y", "--no-deps", "-p", prefix, "-c", "conda-forge", *arguments)


def write_program(path: Path, *command: str | Path) -> None:
    path.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
    path.chmod(0o755)


def assemble(folder: Path) -> None:
    rust, libcxx, zig, sdk = (folder / name for name in ("rust", "libcxx", "zig/ziglang", "sdk"))
    conda(rust, *(f"{name}={RUST}" for name in ("rust", f"rust-std-{HOST}", f"rust-std-{TARGET}")))
    conda(libcxx, "--platform=osx-arm64", "libcxx=16.0.6")
    install(folder, zig.parent, "ziglang==0.15.2")

    shutil.copytree(zig / "lib/libc/include/any-macos-any", sdk / "usr/include")
    shutil.copytree(libcxx / "include/c++", sdk / "usr/include/c++")
    (sdk / "usr/lib").mkdir()
    for name in ("System", "c", "m", "iconv"):
        shutil.copy(zig / "lib/libc/darwin/libSystem.tbd", sdk / f"usr/lib/lib{name}.tbd")
    stand_in = shutil.copy(libcxx / "lib/libc++.dylib", sdk / "usr/lib")
    macho_tools(folder).set_install_id(stand_in, "/usr/lib/libc++.1.dylib")

    linker = rust / f"lib/rustlib/{HOST}/bin/gcc-ld/ld64.lld"
    flags = ["--target=arm64-apple-macos14.0", f"-resource-dir={zig}/lib", "-isysroot", str(sdk)]
    flags += ["-fuse-ld=lld", f"--ld-path={linker}", "-Qunused-arguments"]
    # The headers predate macOS 14, and mark some of what it has as missing.
    flags += ["-D_LIBCPP_DISABLE_AVAILABILITY"]
    write_program(folder / "clang", zig / "zig", "clang", *flags)
    write_program(folder / "ar", zig / "zig", "ar")


def environment(folder: Path) -> dict[str, str]:
    """The variables under which cargo builds for macOS, with a toolchain kept in `folder`."""
    stamp = folder / "stamp"
    recipe = Path(__file__).read_bytes()
    if not stamp.is_file() or stamp.read_bytes() != recipe:
        shutil.rmtree(folder, ignore_errors=True)
        assemble(folder)
        stamp.write_bytes(recipe)
    suffix = TARGET.replace("-", "_")
    return {
        "PATH": f"{folder}/rust/bin{os.pathsep}{os.environ['PATH']}",
        "SDKROOT": f"{folder}/sdk",
        "CARGO_BUILD_TARGET": TARGET,
        f"CARGO_TARGET_{suffix.upper()}_LINKER": f"{folder}/clang",
        # No other build sees the crate without its Linux-only code.
        f"CARGO_TARGET_{suffix.upper()}_RUSTFLAGS": "-D warnings",
        f"CC_{suffix}": f"{folder}/clang",
        f"CXX_{suffix}": f"{folder}/clang",
        f"AR_{suffix}": f"{folder}/ar",
        f"BINDGEN_EXTRA_CLANG_ARGS_{suffix}": shlex.join(["-isysroot", f"{folder}/sdk"]),
    }
