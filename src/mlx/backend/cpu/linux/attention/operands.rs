//! What both attention kernels are given.

use std::mem::MaybeUninit;

use crate::mlx::backend::cpu::linux::threads::Scattered;
use crate::mlx::backend::cpu::linux::view::View;

/// A mask as the kernel reads it, broadcast to the scores.
pub enum Masking<'a> {
    None,
    /// How many keys the first query sees.
    Causal(usize),
    Keep(View<'a, u8>),
    Add(View<'a, f32>),
}

impl Masking<'_> {
    /// As in MLX, a query that sees nothing weighs all keys alike.
    #[inline(always)]
    pub fn kept(score: f32, keep: u8) -> f32 {
        if keep != 0 { score } else { f32::MIN }
    }
}

/// A kernel's operands and their sizes.
pub struct Attention<'a> {
    pub q: View<'a, f32>,
    pub k: View<'a, f32>,
    pub v: View<'a, f32>,
    pub batch: usize,
    pub heads: usize,
    /// How many heads of queries have the same keys.
    pub sharing: usize,
    pub queries: usize,
    pub length: usize,
    pub size: usize,
    pub value_size: usize,
    pub scale: f32,
    pub masking: Masking<'a>,
    pub sinks: Option<&'a [f32]>,
    /// They are `[batch, queries, heads, value_size]`.
    pub results: Scattered<'a>,
}

impl<'a> Attention<'a> {
    pub fn sink(&self, head: usize) -> Option<f32> {
        self.sinks.map(|sinks| sinks[head])
    }

    /// # Safety
    ///
    /// Each may be taken only once.
    pub unsafe fn result(&self, [entry, head, query]: [usize; 3]) -> &'a mut [MaybeUninit<f32>] {
        let row = (entry * self.queries + query) * self.heads + head;
        // SAFETY: the rows do not overlap.
        unsafe { self.results.run(row * self.value_size, self.value_size) }
    }
}
