//! The reverse of a sliding window: each element spreads over one, and overlaps add up.
//!
//! A window splits into *phases*, its places modulo the stride, and *taps*, the strides that it
//! spans. Where every phase has every tap, each phase of the result is an ordinary convolution.
//! Elsewhere the missing taps would be zeros, which turn an infinity that they meet into NaN. So there
//! each element's whole window is computed, and the windows are added up. MLX's own transposed
//! convolution fills the input with zeros, which also multiplies the work by the strides.

use anyhow::{Result, ensure};
use itertools::Itertools;

use crate::ir::Shape;
use crate::ir::shape::{self, Span};
use crate::mlx::array::raw::narrow;
use crate::mlx::{Array, Reduction, Window};

/// Up to this many taps, moving each into place is faster than [`Array::overlap_add`].
const MOST_SEPARATE_TAPS: i64 = 8;

impl Window {
    /// How far `count` windows reach, less the padding.
    pub fn reach(&self, count: i64) -> i64 {
        (count - 1) * self.stride + self.extent() - self.before - self.after
    }

    /// Whether [`Array::conv_transpose`] keeps each element of its input to the results that it reaches.
    pub fn split_into_phases(windows: &[Self]) -> bool {
        let is_whole =
            |window: &Self| window.stride == 1 || window.dilation == 1 && window.size % window.stride == 0;
        // Winograd's method, which convolutions of three by three may use, mixes a whole tile.
        let may_mix = windows.iter().map(|window| window.taps().size).collect_vec().ends_with(&[3, 3]);
        windows.iter().all(is_whole) && !may_mix
    }

    /// The shape that [`Array::phased_weights`] gives weights of shape `dims`.
    pub fn phased_dims(windows: &[Self], dims: &[i64], groups: i64) -> Shape {
        let phases: i64 = windows.iter().map(|window| window.stride).product();
        let taps = windows.iter().map(|window| window.taps().size);
        [(phases * dims[1]).saturating_mul(groups)]
            .into_iter()
            .chain(taps)
            .chain([dims[0] / groups.max(1)])
            .collect()
    }

    /// The window that gathers the taps of one phase.
    fn taps(&self) -> Self {
        let size = self.size / self.stride;
        let overlap = (size - 1) * self.dilation;
        Self { size, stride: 1, dilation: self.dilation, before: overlap, after: overlap }
    }
}

impl Array {
    /// Elements `start..start + len` of `axis`, with zeros past its end.
    pub fn crop(&self, axis: i64, start: i64, len: i64) -> Result<Self> {
        let kept = (self.dim(axis)? - start).clamp(0, len);
        let mut widths = vec![(0, 0); self.rank()];
        widths[self.axis(axis)?].1 = len - kept;
        self.slice_axis(axis, Span::new(start, kept))?.pad(&widths, 0)
    }

    /// Splits the last axis, which holds a window's elements, into taps and phases.
    fn phases(&self, window: &Window, taps: i64, dilation: i64) -> Result<Self> {
        let dilated = self.unsqueeze(-1)?.crop(-1, 0, dilation)?.flatten_from(-2)?;
        let dims = [&self.shape()[..self.rank() - 1], &[taps, window.stride]].concat();
        dilated.crop(-1, 0, narrow(taps * window.stride)?.into())?.reshape(&dims)
    }

    /// Rearranges `[channels, outputs / groups, window...]` for [`Self::conv_transpose`].
    pub fn phased_weights(&self, windows: &[Window], groups: i64) -> Result<Self> {
        let channels = self.dim(0)?;
        ensure!(groups > 0 && channels % groups == 0, "the weights {self} do not split into {groups} groups");
        let mut weights = self.reshape(&[&[groups, channels / groups], &self.shape()[1..]].concat())?;
        for window in windows {
            let taps = window.taps();
            let phases = weights.move_axis(3, -1)?.phases(window, taps.size, 1)?;
            weights = phases.slice_axis(-2, Span { start: taps.size - 1, len: taps.size, step: -1 })?;
        }
        let pairs = |first| (first..).step_by(2).take(windows.len());
        let order = [0].into_iter().chain(pairs(4)).chain([2]).chain(pairs(3)).chain([1]).collect_vec();
        weights.transpose(&order)?.reshape(&Window::phased_dims(windows, self.shape(), groups))
    }

    /// The transpose of [`Self::conv`], with [`Self::phased_weights`], for windows that
    /// [split into phases](Window::split_into_phases). Padding trims the result, and
    /// a negative `after` extends it with zeros.
    pub fn conv_transpose(&self, weights: &Self, windows: &[Window], groups: i64) -> Result<Self> {
        let phased = self.conv(weights, &windows.iter().map(Window::taps).collect_vec(), groups)?;
        let rank = windows.len() as i64;
        let counts = &phased.shape()[1..phased.rank() - 1];
        let strides: Shape = windows.iter().map(|window| window.stride).collect();
        let batch = self.dim(0)?;
        let outputs = weights.dim(0)? / shape::element_count(&strides)? as i64;
        let split = phased.reshape(&[&[batch], counts, &[groups], &strides, &[outputs / groups]].concat())?;
        let mut order = vec![0];
        let mut dims = vec![batch];
        for (axis, (count, stride)) in (1..).zip(counts.iter().zip(&strides)) {
            order.extend([axis, rank + 1 + axis]);
            dims.push(count * stride);
        }
        order.extend([rank + 1, -1]);
        dims.push(outputs);
        split.transpose(&order)?.reshape(&dims)?.trimmed(self, windows)
    }

    /// What the padding leaves of a transposed convolution of `input`.
    fn trimmed(mut self, input: &Self, windows: &[Window]) -> Result<Self> {
        for (axis, window) in (1..).zip(windows) {
            let len = window.reach(input.dim(axis)?);
            ensure!(len > 0, "the padding leaves nothing of the output");
            self = self.crop(axis, window.before, len)?;
        }
        Ok(self)
    }

    /// Rearranges `[channels, outputs / groups, window...]` for [`Self::spread`].
    pub fn spreading_weights(&self, groups: i64) -> Result<Self> {
        let channels = self.dim(0)?;
        ensure!(groups > 0 && channels % groups == 0, "the weights {self} do not split into {groups} groups");
        let area = shape::element_count(&self.shape()[2..])? as i64;
        self.reshape(&[groups, channels / groups, self.dim(1)?, area])?.matrix_transpose()
    }

    /// Like [`Self::conv_transpose`] for any windows, with [`Self::spreading_weights`]. It multiplies
    /// by no zeros of its own.
    pub fn spread(&self, weights: &Self, windows: &[Window]) -> Result<Self> {
        let [groups, channels, area, outputs] = weights.dims()?;
        ensure!(
            self.dim(-1)? == groups * channels,
            "the weights do not fit the {} channels of the input",
            self.dim(-1)?
        );
        let positions = &self.shape()[..self.rank() - 1];
        let count = shape::element_count(positions)? as i64;
        let products = if channels == 1 {
            let kernels = weights.reshape(&[groups, area, outputs])?.move_axis(0, 1)?;
            self.reshape(&[count, 1, groups, 1])?.mul(kernels)?
        } else {
            let rows = self.reshape(&[count, groups, channels])?.move_axis(1, 0)?;
            let products = rows.matmul(&weights.reshape(&[groups, channels, area * outputs])?)?;
            products.reshape(&[groups, count, area, outputs])?.move_axis(0, 2)?
        };
        let sizes = windows.iter().map(|window| window.size).collect_vec();
        let mut y = products.reshape(&[positions, &sizes, &[groups * outputs]].concat())?;
        for (axis, window) in (1..).zip(windows) {
            y = y.move_axis(positions.len() as i64, axis + 1)?.add_windows(axis as usize, window)?;
        }
        y.trimmed(self, windows)
    }

    /// Lays out the windows whose positions are `axis` and whose elements are the next, and adds their
    /// overlaps. The padding stays.
    pub fn add_windows(&self, axis: usize, window: &Window) -> Result<Self> {
        let Window { size, stride, dilation, .. } = *window;
        let position_axis = axis as i64;
        let taps = (window.extent() + stride - 1) / stride;
        if dilation == 1 && taps > MOST_SEPARATE_TAPS {
            let last = self.move_axis(position_axis, -1)?.move_axis(position_axis, -1)?;
            return last
                .overlap_add(&Window { before: 0, after: 0, ..*window })?
                .move_axis(-1, position_axis);
        }
        let run = if dilation == 1 { stride } else { 1 };
        let placed = |first: i64| {
            let len = run.min(size - first);
            let tap = first * dilation / stride;
            let phase = first * dilation % stride;
            let mut widths = vec![(0, 0); self.rank()];
            widths[axis] = (tap, taps - 1 - tap);
            widths[axis + 1] = (phase, stride - phase - len);
            self.slice_axis(position_axis + 1, Span::new(first, len))?.pad(&widths, 0)
        };
        let mut sum = placed(0)?;
        for first in (run..size).step_by(run as usize) {
            sum = sum.add(placed(first)?)?;
        }
        let mut dims = Shape::from_slice(sum.shape());
        dims.remove(axis + 1);
        dims[axis] *= stride;
        sum.reshape(&dims)
    }

    /// Lays out the windows of `[..., positions, window]` along one axis, and adds their overlaps.
    fn overlap_add(&self, window: &Window) -> Result<Self> {
        let outer = &self.shape()[..self.rank() - 2];
        let count = self.dim(-2)?;
        let taps = (window.extent() + window.stride - 1) / window.stride;
        let rows = self.phases(window, taps, window.dilation)?.move_axis(-2, -3)?;
        // Reading padded rows back one place shorter shifts each by its index.
        let dims = [taps, count + taps - 1, window.stride];
        let flat = rows.crop(-2, 0, count + taps)?.flatten_from(-3)?;
        let shifted =
            flat.crop(-1, 0, shape::element_count(&dims)? as i64)?.reshape(&[outer, &dims].concat())?;
        let sums = shifted.reduce(Reduction::Sum, &[-3], false)?.flatten_from(-2)?;
        sums.crop(-1, window.before, window.reach(count))
    }
}
