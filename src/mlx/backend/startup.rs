//! Starting MLX on its thread: its settings, its first evaluation, and what the machine can do.

use std::ffi::{CStr, OsStr};
use std::path::PathBuf;
use std::sync::OnceLock;
use std::{env, mem, ptr};

use anyhow::{Context, Result, bail};

use super::device::{Backend, Device, library_backend};
use super::{cuda, stream};
use crate::ir::DType;
use crate::mlx::{Array, counters, eval};
use crate::sys::mlx::*;

/// MLX reads these once, on first use. The user's own values win.
const MLX_DEFAULTS: [(&str, &str); 2] = [
    // TF32 keeps ten bits of mantissa, so float32 answers would stray from the CPU provider's.
    ("MLX_ENABLE_TF32", "0"),
    // CUDA's caches otherwise throw once a process has seen enough distinct shapes.
    ("MLX_ENABLE_CACHE_THRASHING_CHECK", "0"),
];

const KERNEL_FOLDER_VARIABLE: &str = "MLX_PTX_CACHE_DIR";

/// The kernel version of macOS 15, the first with the residency sets that MLX wires memory through.
const FIRST_DARWIN_THAT_WIRES: u32 = 24;

/// The GPU's name, or why MLX did not start.
static STARTED: OnceLock<Result<String, String>> = OnceLock::new();

fn set_variable(name: &str, value: impl AsRef<OsStr>) {
    // SAFETY: MLX offers no other way to set these. It happens once, while the host registers the
    // library, and is as safe as the host's own `setenv` calls.
    unsafe { env::set_var(name, value) }
}

/// The owner thread calls this once, before its first job.
pub(in crate::mlx) fn start() {
    for (name, value) in MLX_DEFAULTS {
        if env::var_os(name).is_none() {
            set_variable(name, value);
        }
    }
    // The counters are for the sessions' work, and stay at zero if those give MLX none.
    STARTED.get_or_init(|| counters::uncounted(warm_up).map_err(|error| format!("{error:#}")));
}

/// Fails with the cause if [`start`] did.
pub(in crate::mlx) fn outcome() -> Result<()> {
    match STARTED.get().context("MLX has not started")? {
        Ok(_) => Ok(()),
        Err(cause) => bail!("{cause}"),
    }
}

/// Makes MLX create its globals. Returns the GPU's name, if the library is for one.
fn warm_up() -> Result<String> {
    let backend = library_backend();
    let mut gpu_name = String::new();
    if backend != Backend::Cpu {
        gpu_name = warm_up_gpu(backend)
            .with_context(|| format!("this build needs a GPU for {backend}, and has no usable one"))?;
    }
    stream::on_device(Device::Cpu, evaluate_something).context("MLX did not start")?;
    Ok(gpu_name)
}

fn evaluate_something() -> Result<()> {
    eval(&[&Array::scalar(DType::F32, 1)?.neg()?])
}

fn warm_up_gpu(backend: Backend) -> Result<String> {
    if backend == Backend::Cuda {
        cuda::check_driver()?;
    }
    // The allocator opens the GPU and says why it cannot. Asking for a stream first would lose the cause.
    call!(mlx_get_active_memory(&mut 0))?;
    stream::on_device(Device::Gpu, || {
        evaluate_something()?;
        if backend == Backend::Cuda && env::var_os(KERNEL_FOLDER_VARIABLE).is_none() {
            choose_kernel_folder()?;
        }
        gpu_property(c"device_name")
    })
}

/// Has MLX keep the CUDA kernels that it compiles, some of which take half a minute, in the user's cache.
///
/// MLX names them by neither its version nor the GPU's architecture. So the variable is set only for the
/// first compilation, when MLX reads it, and no child process or other copy of MLX sees it.
fn choose_kernel_folder() -> Result<()> {
    let Some(cache) = user_cache_folder() else { return Ok(()) };
    let name = format!("mlx-{}-{}", mlx_version_text()?, gpu_property(c"architecture")?);
    set_variable(KERNEL_FOLDER_VARIABLE, cache.join("ort-mlx/cuda-kernels").join(name));
    let gather = || {
        let table = Array::table(4, |index| index)?;
        eval(&[&table.take(&table, 0)?])
    };
    let compiled = gather();
    // SAFETY: as in `set_variable`.
    unsafe { env::remove_var(KERNEL_FOLDER_VARIABLE) };
    compiled.context("cannot compile a kernel")
}

fn user_cache_folder() -> Option<PathBuf> {
    match env::var_os("XDG_CACHE_HOME").map(PathBuf::from) {
        Some(folder) if folder.is_absolute() => Some(folder),
        _ => Some(env::home_dir()?.join(".cache")),
    }
}

fn mlx_version_text() -> Result<String> {
    let mut version = mlx_string { ctx: ptr::null_mut() };
    call!(mlx_version(&mut version))?;
    // SAFETY: the text is copied before the handle is freed.
    unsafe {
        let text = CStr::from_ptr(mlx_string_data(version)).to_string_lossy().into_owned();
        mlx_string_free(version);
        Ok(text)
    }
}

fn gpu_property(key: &CStr) -> Result<String> {
    // SAFETY: both handles are freed once, and the text is copied while `info` still owns it.
    unsafe {
        let gpu = mlx_device_new_type(MLX_GPU, 0);
        let mut info = mlx_device_info_new();
        let mut text = ptr::null();
        let is_known = mlx_device_info_get(&mut info, gpu) == 0
            && mlx_device_info_get_string(&mut text, info, key.as_ptr()) == 0;
        let value = is_known.then(|| CStr::from_ptr(text).to_string_lossy().into_owned());
        mlx_device_info_free(info);
        mlx_device_free(gpu);
        value.with_context(|| format!("MLX does not know the GPU's {key:?}"))
    }
}

/// Where a wired limit would be accepted and do nothing, as words that follow "no effect".
pub fn where_wiring_is_ignored() -> Option<String> {
    let gpu_name = STARTED.get()?.as_ref().ok()?;
    ignores_wiring(library_backend(), gpu_name, darwin_version())
}

fn ignores_wiring(backend: Backend, gpu_name: &str, darwin: Option<u32>) -> Option<String> {
    if backend != Backend::Metal {
        Some(format!("on MLX's {backend} back end"))
    } else if gpu_name.contains("Paravirtual") {
        Some("in a virtual machine".into())
    } else if darwin.is_some_and(|version| version < FIRST_DARWIN_THAT_WIRES) {
        Some("before macOS 15".into())
    } else {
        None
    }
}

/// The major version of the kernel, if it is macOS's.
fn darwin_version() -> Option<u32> {
    // SAFETY: the struct is plain data, and `uname` leaves a C string in each of its fields.
    unsafe {
        let mut system: libc::utsname = mem::zeroed();
        libc::uname(&mut system);
        if CStr::from_ptr(system.sysname.as_ptr()) != c"Darwin" {
            return None;
        }
        CStr::from_ptr(system.release.as_ptr()).to_str().ok()?.split('.').next()?.parse().ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_real_mac_with_macos_15_wires_memory() {
        let place = |backend, name, darwin| ignores_wiring(backend, name, darwin).unwrap_or_default();
        assert_eq!(place(Backend::Metal, "Apple M1", Some(24)), "");
        assert_eq!(place(Backend::Metal, "Apple M1", Some(23)), "before macOS 15");
        assert_eq!(place(Backend::Metal, "Apple Paravirtual device", Some(25)), "in a virtual machine");
        assert_eq!(place(Backend::Cuda, "NVIDIA H100", None), "on MLX's cuda back end");
    }
}
