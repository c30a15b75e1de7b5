//! Stages MLX, compiles mlx-c with our shims, and generates the bindings to both.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, str};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result<()> {
    println!("cargo::rerun-if-changed=vendor/mlx-c");
    println!("cargo::rerun-if-changed=tools/stage_mlx.py");
    println!("cargo::rerun-if-env-changed=ORT_MLX_PREFIX");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let macos = env::var("CARGO_CFG_TARGET_OS")? == "macos";
    // MLX goes beside the finished library, so that it loads straight from cargo's output.
    let root = out.ancestors().nth(3).ok_or("OUT_DIR is not inside a cargo profile folder")?;
    let prefix = stage_mlx(root, if macos { "macos14" } else { "cpu" })?;
    if env::var_os("ORT_MLX_PREFIX").is_some_and(|named| !named.is_empty()) {
        println!("cargo::rerun-if-changed={}", prefix.join("lib").display());
    }

    let mlx_c = mlx_c_sources()?;
    cc::Build::new()
        .cpp(true)
        .std("c++20")
        .opt_level(1)
        .debug(false)
        .warnings(false)
        .flag("-fvisibility=hidden")
        .include(&mlx_c)
        .include(prefix.join("include"))
        .file("vendor/mlx-c/unit.cpp")
        .try_compile("mlxc")?;
    generate_bindings(&mlx_c, root, &out)?;

    println!("cargo::rustc-link-search=native={}", root.join("mlx").display());
    println!("cargo::rustc-link-lib=dylib=mlx_ort");
    // This leaves out the standard library's debug information; Cargo.toml says why cargo may not.
    if env::var("DEBUG")? == "false" {
        println!("cargo::rustc-link-arg=-Wl,-S");
    }
    if macos {
        println!("cargo::rustc-link-arg=-Wl,-rpath,@loader_path/mlx");
        println!("cargo::rustc-link-arg-cdylib=-Wl,-install_name,@rpath/libonnxruntime_mlx_ep.dylib");
    } else {
        // The CUDA packages keep MLX in the provider's own folder.
        println!("cargo::rustc-link-arg=-Wl,-rpath,$ORIGIN/mlx:$ORIGIN");
    }
    Ok(())
}

/// Returns the folder with MLX's `include` and `lib`.
fn stage_mlx(root: &Path, variant: &str) -> Result<PathBuf> {
    run_python(python().arg("tools/check_python.py"))?;
    let libclang = cfg!(target_os = "linux").then_some("--libclang");
    run_python(python().arg("tools/stage_mlx.py").arg(root).arg(variant).args(libclang))?;
    Ok(root.join("mlx-build/prefix"))
}

fn python() -> Command {
    let mut command = Command::new(env::var_os("PYTHON").unwrap_or("python3".into()));
    command.arg("-I");
    command
}

fn run_python(command: &mut Command) -> Result<()> {
    let status = command.status().map_err(|error| format!("cannot run {command:?}: {error}; set PYTHON"))?;
    if !status.success() {
        return Err("could not stage MLX; see the output above".into());
    }
    Ok(())
}

fn mlx_c_sources() -> Result<PathBuf> {
    let metadata = cargo_metadata::MetadataCommand::new().exec()?;
    let package = metadata.packages.iter().find(|package| package.name == "mlx-sys");
    let manifest = &package.ok_or("cargo did not fetch mlx-sys")?.manifest_path;
    Ok(manifest.with_file_name("src/mlx-c").into())
}

fn generate_bindings(mlx_c: &Path, root: &Path, out: &Path) -> Result<()> {
    let mut bindings = bindgen::builder()
        .header("vendor/mlx-c/shims.h")
        .clang_arg(format!("-I{}", mlx_c.display()))
        .allowlist_item("_?(ort_)?mlx_.*")
        .prepend_enum_name(false)
        .layout_tests(false);
    if cfg!(target_os = "linux") {
        // PyPI's libclang has no builtin headers, so it borrows the C compiler's.
        let compiler = cc::Build::new().try_get_compiler()?;
        let builtin = compiler.to_command().arg("-print-file-name=include").output()?.stdout;
        // A second set, from a clang on the path, would hide the system's `stdint.h` behind the same guard.
        bindings = bindings.detect_include_paths(false);
        bindings = bindings.clang_args(["-isystem", str::from_utf8(&builtin)?.trim()]);
        #[allow(unsafe_code)]
        // SAFETY: the build script has no other thread that reads the environment.
        unsafe {
            env::set_var("LIBCLANG_PATH", root.join("mlx-build/libclang/clang/native"));
        }
    }
    Ok(bindings.generate()?.write_to_file(out.join("mlx_c.rs"))?)
}
