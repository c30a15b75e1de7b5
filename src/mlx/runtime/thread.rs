//! The one thread that makes every MLX call.
//!
//! MLX keeps streams and compiled graphs per thread and never reclaims them, so calling it from the
//! host's threads would leak a queue for each, and could replay a stale compiled graph.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Sender, channel, sync_channel};
use std::time::Duration;
use std::{process, thread};

use anyhow::{Context, Result, ensure};

use crate::mlx::backend::device::{Backend, Device, library_backend};
use crate::mlx::backend::{startup, stream};
use crate::mlx::runtime::error;
use crate::mlx::runtime::scheduler::{self, EXITING, Job, UNFINISHED, Urgency};

struct Owner {
    jobs: Sender<(Job, Urgency)>,
    process: u32,
}

static OWNER: OnceLock<std::io::Result<Owner>> = OnceLock::new();

thread_local! {
    static IS_OWNER: Cell<bool> = const { Cell::new(false) };
    static IS_EXITING_THREAD: Cell<bool> = const { Cell::new(false) };
}

/// How long other threads are held once the process is exiting. Sent straight back, they would run
/// into a host that is being torn down; held for good, they would hang a handler that joins them.
const EXIT_GRACE: Duration = Duration::from_secs(3);

fn start() -> std::io::Result<Owner> {
    keep_library_loaded();
    let (jobs, queue) = channel();
    let (has_started, started) = channel();
    thread::Builder::new().name("ort-mlx".into()).spawn(move || {
        IS_OWNER.set(true);
        error::install_handler();
        startup::start();
        stop_first_at_exit();
        let _ = has_started.send(());
        scheduler::serve(queue);
    })?;
    started.recv().map_err(std::io::Error::other)?;
    Ok(Owner { jobs, process: process::id() })
}

/// The thread and MLX's callbacks point into this library, so unregistering must not unmap it.
fn keep_library_loaded() {
    // SAFETY: `Dl_info` is plain data, and `dladdr` fills in a C string when it succeeds.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        if libc::dladdr(stop as *const libc::c_void, &mut info) != 0 {
            libc::dlopen(info.dli_fname, libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE);
        }
    }
}

/// Exit handlers run in reverse order, so this puts ours before the destructors of all the globals
/// that MLX and the host have made so far.
fn stop_first_at_exit() {
    // SAFETY: the library is never unloaded.
    unsafe { libc::atexit(stop) };
}

/// Ends the jobs in progress and refuses later ones: evaluating during exit crashes.
extern "C" fn stop() {
    let is_busy = UNFINISHED.load(Ordering::Relaxed) > 0;
    IS_EXITING_THREAD.set(true);
    if !EXITING.swap(true, Ordering::AcqRel) && !IS_OWNER.get() {
        let _ = submit(Urgency::default(), || ());
        if is_busy {
            // Threads that are between two runs come back, and are held.
            thread::sleep(Duration::from_millis(50));
        }
    }
}

fn owner() -> Result<&'static Owner> {
    let owner = OWNER.get_or_init(start).as_ref().context("cannot start MLX's thread")?;
    ensure!(owner.process == process::id(), "MLX does not survive fork; start worker processes by spawning");
    Ok(owner)
}

/// Fails in a forked child, where MLX's thread is gone and any lock may be held for good.
pub fn ensure_usable() -> Result<()> {
    owner().map(drop)
}

/// The back end that this MLX library was built for. The first call starts MLX.
pub fn backend() -> Result<Backend> {
    ensure_usable()?;
    Ok(library_backend())
}

/// Fails with the cause if MLX could not start. A GPU build then cannot even use the CPU, because all
/// of its memory comes from the GPU's allocator.
pub fn ensure_started() -> Result<()> {
    ensure_usable()?;
    startup::outcome()
}

fn submit<R: Send>(urgency: Urgency, work: impl FnOnce() -> R + Send) -> Result<R> {
    if IS_OWNER.get() {
        return Ok(work());
    }
    let owner = owner()?;
    // MLX and the host go on making globals on first use, ever more seldom.
    static SUBMITTED: AtomicU64 = AtomicU64::new(0);
    if SUBMITTED.fetch_add(1, Ordering::Relaxed).is_power_of_two() {
        stop_first_at_exit();
    }
    let (reply, result) = sync_channel(1);
    // A tuple drops its fields in order, so a job that never runs is gone before the caller wakes.
    let parts = (work, reply);
    let job: Box<dyn FnOnce() + Send + '_> = Box::new(move || {
        let (work, reply) = { parts };
        let _ = reply.send(catch_unwind(AssertUnwindSafe(work)));
    });
    // SAFETY: only the lifetime changes, and this call waits until the job has run or was dropped.
    let job = unsafe { std::mem::transmute::<Box<dyn FnOnce() + Send + '_>, Job>(job) };
    UNFINISHED.fetch_add(1, Ordering::Relaxed);
    scheduler::announce(urgency);
    let outcome = owner.jobs.send((job, urgency)).ok().and_then(|()| result.recv().ok());
    UNFINISHED.fetch_sub(1, Ordering::Relaxed);
    if EXITING.load(Ordering::Acquire) && !IS_EXITING_THREAD.get() {
        thread::sleep(EXIT_GRACE);
    }
    let outcome = outcome.context("the process is exiting, or is out of memory")?;
    Ok(outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
}

/// Runs `work` on MLX's thread, building for `device`, and waits for it.
pub fn on_owner<R: Send>(device: Device, work: impl FnOnce() -> Result<R> + Send) -> Result<R> {
    on_owner_with(Urgency::default(), device, work)
}

pub fn on_owner_with<R: Send>(
    urgency: Urgency,
    device: Device,
    work: impl FnOnce() -> Result<R> + Send,
) -> Result<R> {
    submit(urgency, || stream::on_device(device, work))?
}

/// A value that holds arrays. Any thread may keep it, but only MLX's thread touches or drops it.
pub struct Owned<T>(ManuallyDrop<T>);

// SAFETY: the value is made, used and dropped on the owner thread alone.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    pub fn new(value: T) -> Self {
        assert!(IS_OWNER.get(), "made off MLX's thread");
        Self(ManuallyDrop::new(value))
    }

    pub fn get(&self) -> &T {
        assert!(IS_OWNER.get(), "used off MLX's thread");
        &self.0
    }

    fn free(&mut self) {
        // SAFETY: only `drop` calls this, once.
        unsafe { ManuallyDrop::drop(&mut self.0) }
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // After a fork or during exit there is no owner, and the value is left to the system.
        let _ = submit(Urgency::default(), || self.free());
    }
}
