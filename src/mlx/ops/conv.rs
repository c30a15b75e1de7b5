//! Convolutions, on channels-last arrays: `[batch, spatial..., channels]`.

use anyhow::{Result, ensure};
use itertools::Itertools;

use super::matmul::FEWEST_ROWS;
use crate::ir::shape::Span;
use crate::ir::{DType, Shape, shape};
use crate::mlx::array::raw::{narrow, narrow_all};
use crate::mlx::array::size;
use crate::mlx::backend::cpu;
use crate::mlx::backend::quirks;
use crate::mlx::runtime::counters;
use crate::mlx::{Array, Cost, IntoArray, Window};
use crate::sys::mlx::*;

/// The outputs and channels that MLX would add for Metal's kernels, if we have to add them first.
fn padding_by_metal(weights: &Array, windows: &[Window], groups: i64, positions: usize) -> Option<[i64; 2]> {
    let outputs = weights.shape()[0];
    let channels = *weights.shape().last()?;
    let extra = [if outputs <= 16 { 0 } else { outputs }, channels].map(|count| (-count).rem_euclid(16));
    let would_pad = match windows {
        [down, across] => {
            let is_large = positions >= 256 && down.size * across.size >= 9 && channels > 4;
            is_large && extra[0] == 0 && (down.stride, across.stride) == (1, 1)
        }
        _ => windows.len() == 3,
    };
    quirks::FREED_CONV_PADDING.needs_detour(would_pad && groups == 1 && extra != [0, 0]).then_some(extra)
}

/// Whether MLX's convolution is lacking, inexact or slow, so that a product of patches takes its place.
fn needs_unfolding(x: &Array, weights: &Array, windows: &[Window], groups: i64) -> bool {
    let lacking = !(1..=3).contains(&windows.len()) || windows.len() == 3 && groups > 1;
    let inexact = !x.dtype().is_float() || x.dtype() == DType::F64;
    let mixes_in_groups = windows.len() == 2 && groups > 1 && weights.shape().last() > Some(&1);
    let is_dilated = windows.iter().any(|window| window.dilation > 1);
    lacking || inexact || quirks::SLOW_CONV.is_present() && (mixes_in_groups || is_dilated)
}

impl Array {
    /// The shape that [`Self::conv`] gives, if its operands fit.
    pub(in crate::mlx) fn conv_shape(
        &self,
        weights: &Self,
        windows: &[Window],
        groups: i64,
    ) -> Result<Vec<i64>> {
        let counts = self.window_counts(windows)?;
        let outputs = weights.dim(0)?;
        let fits = weights.rank() == self.rank()
            && windows.iter().zip(&weights.shape()[1..]).all(|(window, &size)| window.size == size)
            && groups > 0
            && outputs % groups == 0
            && weights.dim(-1)?.checked_mul(groups) == Some(self.dim(-1)?);
        ensure!(fits, "channels-last weights {weights} in {groups} groups do not fit the input {self}");
        Ok([&[self.dim(0)?], &*counts, &[outputs]].concat())
    }

    /// Matrices whose product is a non-empty convolution, as `[groups, positions, outputs / groups]`.
    pub(in crate::mlx) fn unfolded(
        &self,
        weights: &Self,
        windows: &[Window],
        groups: i64,
        fill: impl IntoArray,
    ) -> Result<(Self, Self)> {
        let channels = weights.dim(-1)?;
        let patch = weights.size() as i64 / weights.dim(0)?;
        let patches = self.windows(windows, fill)?.reshape(&[-1, patch / channels, groups, channels])?;
        let rows = patches.move_axis(2, 0)?.reshape(&[groups, -1, patch])?;
        Ok((rows, weights.reshape(&[groups, -1, patch])?.matrix_transpose()?))
    }

    /// Correlates with `weights`, which are `[outputs, window..., channels / groups]`.
    pub fn conv(&self, weights: &Self, windows: &[Window], groups: i64) -> Result<Self> {
        let dims = self.conv_shape(weights, windows, groups)?;
        if self.size() == 0 || weights.size() == 0 {
            return Self::full(&dims, self.dtype(), 0);
        }
        let patch = weights.size() / weights.dim(0)? as usize * groups as usize;
        let lays_out_patches =
            needs_unfolding(self, weights, windows, groups) || quirks::CONV_PATCHES.is_present();
        let scratch_bytes = if lays_out_patches && !cpu::convolves(self, weights) { 8 * patch } else { 0 };
        let cost = Cost {
            operations: 2 * weights.size() as u64,
            fewest: FEWEST_ROWS,
            ..Cost::scratch(scratch_bytes)
        };
        self.over_windows(windows, cost, |piece| {
            piece.of(self)?.conv_at_once(weights, &piece.windows, groups)
        })
    }

    fn conv_at_once(&self, weights: &Self, windows: &[Window], groups: i64) -> Result<Self> {
        let dims = self.conv_shape(weights, windows, groups)?;
        let outputs = weights.dim(0)?;
        if self.size() == 0 {
            return Self::full(&dims, self.dtype(), 0);
        }
        counters::performs(2 * weights.size(), shape::element_count(&dims[..dims.len() - 1])?);
        if let Some(fast) = cpu::conv(self, weights, windows, &dims)? {
            return Ok(fast);
        }
        let positions = shape::element_count(&dims[..dims.len() - 1])?;
        let patch = weights.size() / outputs as usize;

        if needs_unfolding(self, weights, windows, groups) {
            let (rows, columns) = self.unfolded(weights, windows, groups, 0)?;
            return rows.matmul(&columns)?.move_axis(0, 1)?.reshape(&dims);
        }

        if let Some([extra_outputs, extra_channels]) = padding_by_metal(weights, windows, groups, positions) {
            let mut widths = vec![(0, 0); self.rank()];
            widths[self.rank() - 1].1 = extra_channels;
            let x = self.pad(&widths, 0)?;
            widths[0].1 = extra_outputs;
            return x.conv(&weights.pad(&widths, 0)?, windows, groups)?.slice_axis(-1, Span::new(0, outputs));
        }
        let unpadded =
            || windows.iter().map(|&window| Window { before: 0, after: 0, ..window }).collect_vec();
        let is_lopsided = windows.iter().any(|window| window.stride == 1 && window.before != window.after);
        if quirks::SYMMETRIC_CONV_PADDING.needs_detour(is_lopsided) {
            return self.padded_for(windows, 0)?.conv(weights, &unpadded(), groups);
        }
        let overruns = |(window, count): (&Window, &i64)| window.before > count * window.stride;
        if quirks::CONV_PADDING_OVERRUN.is_present() && windows.iter().zip(&dims[1..]).any(overruns) {
            return counters::uncounted(|| self.padded_for(windows, 0))?.conv(weights, &unpadded(), groups);
        }
        if quirks::CONV_PATCHES.is_present() {
            let patches = positions.saturating_mul(patch).saturating_mul(4);
            size::fits_in_memory(patches)?;
            counters::allocates(patches);
        }
        let column = |field: fn(&Window) -> i64| narrow_all(&windows.iter().map(field).collect::<Shape>());
        let stride = column(|window| window.stride)?;
        let dilation = column(|window| window.dilation)?;
        let before = column(|window| window.before)?;
        let after = column(|window| window.after)?;
        let ones = column(|_| 1)?;
        let n = windows.len();
        kernel!(mlx_conv_general(
            self.raw(),
            weights.raw(),
            stride.as_ptr(),
            n,
            before.as_ptr(),
            n,
            after.as_ptr(),
            n,
            dilation.as_ptr(),
            n,
            ones.as_ptr(),
            n,
            narrow(groups)?,
            false
        ))
    }
}
