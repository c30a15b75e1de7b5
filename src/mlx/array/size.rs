//! Checks on sizes that MLX would otherwise crash on.

use std::hint::black_box;
use std::sync::LazyLock;

use anyhow::{Result, ensure};

use crate::ir::shape;
use crate::mlx::backend::quirks;

/// A broadcast takes no memory however large it is, but MLX's CPU kernels count elements in 32 bits,
/// and a GPU would work on it for hours.
pub(in crate::mlx) fn countable(dims: &[i64]) -> Result<()> {
    let bits = if quirks::NARROW_COUNTS.is_present() { 31 } else { 38 };
    ensure!(
        shape::element_count(dims)? < 1 << bits,
        "shape {dims:?} has too many elements: the limit is 2^{bits} - 1"
    );
    Ok(())
}

/// Refuses what a kernel would crash on failing to allocate. GPUs report their own failures.
pub(in crate::mlx) fn fits_in_memory(bytes: usize) -> Result<()> {
    if quirks::UNCHECKED_ALLOCATION.is_present() { fits_on_host(bytes) } else { Ok(()) }
}

pub(in crate::mlx) fn fits_on_host(bytes: usize) -> Result<()> {
    const LARGE: usize = 16 << 20;
    static MEMORY: LazyLock<usize> = LazyLock::new(|| {
        // SAFETY: `sysconf` only reads system settings.
        unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) as usize * libc::sysconf(libc::_SC_PAGESIZE) as usize }
    });
    // The process may also have a cap of its own. Asking for untouched address space costs little.
    let is_granted = || black_box(&mut Vec::<u8>::new()).try_reserve_exact(bytes + 4 * LARGE).is_ok();
    ensure!(
        bytes < LARGE || bytes <= *MEMORY && is_granted(),
        "a tensor of {bytes} bytes does not fit in this machine's memory"
    );
    Ok(())
}
