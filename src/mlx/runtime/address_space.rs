//! Makes a cap on the process's memory an error. MLX's CPU kernels, and Rust's own allocations, would crash.

use std::{mem, ptr};

use anyhow::{Result, ensure};

/// Room for the graph, for kernels' own scratch, and for the stacks of threads that have yet to start.
const MARGIN: usize = 40 << 20;

fn is_capped() -> bool {
    [libc::RLIMIT_AS, libc::RLIMIT_DATA].into_iter().any(|resource| {
        // SAFETY: the struct is plain data, which the call fills in.
        unsafe {
            let mut limit: libc::rlimit = mem::zeroed();
            libc::getrlimit(resource, &mut limit) == 0 && limit.rlim_cur != libc::RLIM_INFINITY
        }
    })
}

/// Asking for pages that are never touched costs little.
fn is_granted(bytes: usize) -> bool {
    let access = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: the mapping is new, and is removed unused.
    unsafe {
        let pages = libc::mmap(ptr::null_mut(), bytes, access, libc::MAP_PRIVATE | libc::MAP_ANON, -1, 0);
        pages != libc::MAP_FAILED && libc::munmap(pages, bytes) == 0
    }
}

/// Whether the process may take `bytes` more, and as much again for copies that kernels make unseen.
pub fn has_room(bytes: u64) -> bool {
    !is_capped() || is_granted((bytes as usize).saturating_mul(2).saturating_add(MARGIN))
}

pub fn ensure_room(bytes: u64) -> Result<()> {
    ensure!(
        has_room(bytes),
        "out of memory: the process's limit leaves too little room to allocate {bytes} bytes"
    );
    Ok(())
}
