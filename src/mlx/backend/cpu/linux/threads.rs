//! Spreading a kernel over threads and vector lanes.

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::slice;
use std::sync::Once;
use std::sync::atomic::{AtomicUsize, Ordering};

use rayon::prelude::*;
use rten_simd::{Isa, SimdOp};

/// Elements' worth of light work that pays for waking another thread.
const PART: usize = 1 << 15;

/// Makes the caller, MLX's CPU worker, one of rayon's threads. From outside the pool it would hand
/// each kernel over and sleep, which takes longer than most kernels.
pub fn join_pool() {
    static JOINED: Once = Once::new();
    JOINED.call_once(|| {
        let pool = rayon::ThreadPoolBuilder::new().thread_name(|index| format!("ort-mlx-{index}"));
        if let Err(error) = pool.use_current_thread().build_global() {
            log::warn!("cannot set up the CPU kernels' threads: {error}");
        }
    });
}

/// Calls `work` for each of `count` tasks, on the pool's threads.
///
/// This and the next take no closure by its type, or rayon would be compiled anew for each kernel.
pub fn in_parallel(count: usize, work: &(dyn Fn(usize) + Sync)) {
    (0..count).into_par_iter().for_each(work);
}

fn chunks_in_parallel<T: Send>(results: &mut [T], size: usize, work: &(dyn Fn(usize, &mut [T]) + Sync)) {
    results.par_chunks_mut(size).enumerate().for_each(|(index, chunk)| work(index, chunk));
}

/// Calls `work` with whole rows of `results` and the index of the first. A row costs as much as a
/// pass over `cost` elements.
pub fn for_each_part<T: Send>(
    results: &mut [T],
    width: usize,
    cost: usize,
    work: impl Fn(usize, &mut [T]) + Sync,
) {
    let rows = PART.div_ceil(cost);
    if results.len() < 2 * rows * width {
        return work(0, results);
    }
    chunks_in_parallel(results, rows * width, &|index, part| work(index * rows, part));
}

/// The next task in one thread's share, on a cache line of its own.
#[repr(align(128))]
struct Cursor(AtomicUsize);

/// Calls `work` for each of `count` tasks, with the `state` of its thread. A task costs as much as a pass
/// over `cost` elements.
///
/// A thread takes neighbouring tasks in order, which keeps its cache warm, and then helps the others.
pub fn for_each_task<S>(
    count: usize,
    cost: usize,
    state: impl Fn() -> S + Sync,
    work: impl Fn(&mut S, usize) + Sync,
) {
    let threads = rayon::current_num_threads().min(count).min(count.saturating_mul(cost) / PART);
    if threads < 2 {
        let mut state = state();
        return (0..count).for_each(|task| work(&mut state, task));
    }
    let start = |share: usize| share * count / threads;
    let cursors: Vec<_> = (0..threads).map(|share| Cursor(start(share).into())).collect();
    in_parallel(threads, &|thread| {
        let mut ours = None;
        for share in (thread..threads).chain(0..thread) {
            let next = || cursors[share].0.fetch_add(1, Ordering::Relaxed);
            for task in std::iter::repeat_with(next).take_while(|&task| task < start(share + 1)) {
                work(ours.get_or_insert_with(&state), task);
            }
        }
    });
}

/// A result whose threads each write runs that lie all over it.
pub struct Scattered<'a>(*mut MaybeUninit<f32>, usize, PhantomData<&'a mut f32>);

// SAFETY: the callers of `run` keep the threads apart.
unsafe impl Sync for Scattered<'_> {}

impl<'a> Scattered<'a> {
    pub fn new(results: &'a mut [MaybeUninit<f32>]) -> Self {
        Self(results.as_mut_ptr(), results.len(), PhantomData)
    }

    /// # Safety
    ///
    /// No two runs may overlap.
    pub unsafe fn run(&self, start: usize, len: usize) -> &'a mut [MaybeUninit<f32>] {
        assert!(start + len <= self.1);
        // SAFETY: the run lies within the result, and is the caller's alone.
        unsafe { slice::from_raw_parts_mut(self.0.add(start), len) }
    }
}

struct Vectorized<F>(F);

impl<F: FnOnce()> SimdOp for Vectorized<F> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, _: I) {
        self.0();
    }
}

/// The bound makes the closure one that is called once. Any other kind would be called through a shim
/// that is not inlined, and so is compiled for the oldest processors.
pub fn dispatch(work: impl FnOnce()) {
    Vectorized(work).dispatch();
}

/// Has the compiler vectorize a loop for the machine that runs it.
macro_rules! vectorized {
    ($body:expr) => {
        $crate::mlx::backend::cpu::linux::threads::dispatch(
            #[inline(always)]
            || $body,
        )
    };
}

pub(super) use vectorized;
