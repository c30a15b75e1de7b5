//! Weighted sums of the elements along one axis, from tables that the host has worked out.

use anyhow::{Context, Result, ensure};
use itertools::Itertools;

use crate::ir::Tensor;
use crate::mlx::backend::cpu;
use crate::mlx::{Array, Cost, Reduction};

/// Up to this many terms are added one by one, which MLX can fuse. More go through one reduction.
const FEW_TAPS: usize = 4;

/// One term of every output's weighted sum.
#[derive(Clone, Default)]
pub struct Tap {
    pub sources: Vec<i64>,
    pub weights: Vec<f32>,
}

impl Tap {
    pub fn read(&self, x: &Array, axis: usize) -> Result<Array> {
        x.pick(axis, self.sources.len() as i64, |at| self.sources[at as usize])
    }

    /// The weights, to broadcast with what [`Self::read`] gives.
    pub fn weights_for(&self, x: &Array, axis: usize) -> Result<Array> {
        Array::from_tensor(&Tensor::vector(x.dtype(), self.weights.iter().copied()))?
            .laid_along(axis, x.rank())
    }

    fn term(&self, x: &Array, axis: usize) -> Result<Array> {
        self.read(x, axis)?.mul(self.weights_for(x, axis)?)
    }
}

impl Array {
    /// Replaces `axis` with the sums of `taps`, which have one length.
    pub fn resample(&self, axis: usize, taps: &[Tap]) -> Result<Self> {
        let len = taps.first().context("there is nothing to add")?.sources.len();
        let by_output = || (0..len).cartesian_product(taps);
        let is_inside = |source| (0..self.shape()[axis]).contains(source);
        ensure!(
            taps.iter().flat_map(|tap| &tap.sources).all(is_inside),
            "a tap is outside axis {axis} of {self}"
        );
        let sources = by_output().map(|(at, tap)| tap.sources[at] as u32).collect_vec();
        let weights = by_output().map(|(at, tap)| tap.weights[at]).collect_vec();
        self.along_stored_axis(axis, |x, axis| {
            match cpu::resample(x, axis, len as i64, &sources, &weights)? {
                Some(fast) => Ok(fast),
                None => x.resample_by_gathers(axis, taps),
            }
        })
    }

    fn resample_by_gathers(&self, axis: usize, taps: &[Tap]) -> Result<Self> {
        if taps.len() <= FEW_TAPS {
            return taps[1..]
                .iter()
                .try_fold(taps[0].term(self, axis)?, |sum, tap| sum.add(tap.term(self, axis)?));
        }
        let row_bytes = self.nbytes() / self.shape()[axis].max(1) as usize;
        let cost = Cost::scratch(2 * row_bytes).times(taps.len() as i64);
        Self::in_pieces(taps[0].sources.len() as i64, cost, axis as i64, |span| {
            let outputs = span.start as usize..(span.start + span.len) as usize;
            let all = Tap {
                sources: taps.iter().flat_map(|tap| &tap.sources[outputs.clone()]).copied().collect(),
                weights: taps.iter().flat_map(|tap| &tap.weights[outputs.clone()]).copied().collect(),
            };
            let mut dims = self.shape_with(axis, span.len);
            dims.insert(axis, taps.len() as i64);
            all.term(self, axis)?.reshape(&dims)?.reduce(Reduction::Sum, &[axis as i64], false)
        })
    }
}
