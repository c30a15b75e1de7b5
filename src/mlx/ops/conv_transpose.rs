//! The reverse of a sliding window: each element spreads over one, and overlaps add up.
//!
//! A window splits into *phases*, its places modulo the stride, and *taps*, the strides that it
//! spans. Each phase of the result is then an ordinary convolution. MLX's own transposed
//! convolution fills the input with zeros instead, which multiplies the work by the strides.

use std::mem;

use anyhow::{Result, ensure};
use itertools::Itertools;

use crate::ir::Shape;
use crate::ir::shape::{self, Span};
use crate::mlx::array::raw::narrow;
use crate::mlx::{Array, Reduction, Window};

impl Window {
    /// How far `count` windows reach, less the padding.
    pub fn reach(&self, count: i64) -> i64 {
        (count - 1) * self.stride + self.extent() - self.before - self.after
    }

    /// The window whose phases are computed. Taps include the gaps of a dilation, so where those are
    /// wider than the stride, it is less work to fill the input with zeros and take unit strides.
    fn phased(&self) -> Self {
        if self.size > 1 && self.dilation > self.stride { Self { stride: 1, ..*self } } else { *self }
    }

    /// The window that gathers the taps of one phase.
    fn taps(&self) -> Self {
        let (size, dilation) = match self.stride {
            1 => (self.size, self.dilation),
            stride => ((self.extent() + stride - 1) / stride, 1),
        };
        let overlap = (size - 1) * dilation;
        Self { size, stride: 1, dilation, before: overlap, after: overlap }
    }
}

impl Array {
    /// Elements `start..start + len` of `axis`, with zeros past its end.
    pub(in crate::mlx) fn crop(&self, axis: i64, start: i64, len: i64) -> Result<Self> {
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
        let outputs = self.dim(1)?;
        ensure!(groups > 0 && channels % groups == 0, "the weights {self} do not split into {groups} groups");
        let windows = &windows.iter().map(Window::phased).collect_vec();
        let mut weights = self.reshape(&[&[groups, channels / groups], &self.shape()[1..]].concat())?;
        for window in windows {
            let taps = window.taps();
            let phases =
                weights.move_axis(3, -1)?.phases(window, taps.size, window.dilation / taps.dilation)?;
            weights = phases.slice_axis(-2, Span { start: taps.size - 1, len: taps.size, step: -1 })?;
        }
        let pairs = |first| (first..).step_by(2).take(windows.len());
        let order = [0].into_iter().chain(pairs(4)).chain([2]).chain(pairs(3)).chain([1]).collect_vec();
        let rows: Shape = windows.iter().map(|window| window.stride).chain([groups, outputs]).collect();
        let mut dims = vec![shape::element_count(&rows)? as i64];
        dims.extend(windows.iter().map(|window| window.taps().size).chain([channels / groups]));
        weights.transpose(&order)?.reshape(&dims)
    }

    /// The transpose of [`Self::conv`], with [`Self::phased_weights`]. Padding trims the result, and
    /// a negative `after` extends it with zeros.
    pub fn conv_transpose(&self, weights: &Self, windows: &[Window], groups: i64) -> Result<Self> {
        if let Some(at) = windows.iter().position(|window| window.phased() != *window) {
            let axis = at as i64 + 1;
            let mut unit = windows.to_vec();
            let mut dims = Shape::from_slice(self.shape());
            let stride = mem::replace(&mut unit[at].stride, 1);
            dims[at + 1] *= stride;
            let spaced = self.unsqueeze(axis + 1)?.crop(axis + 1, 0, stride)?.reshape(&dims)?;
            return spaced
                .crop(axis, 0, (dims[at + 1] - stride + 1).max(0))?
                .conv_transpose(weights, &unit, groups);
        }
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
        let mut y = split.transpose(&order)?.reshape(&dims)?;
        for (axis, window) in (1..).zip(windows) {
            let len = window.reach(self.dim(axis)?);
            ensure!(len > 0, "the padding leaves nothing of the output");
            y = y.crop(axis, window.before, len)?;
        }
        Ok(y)
    }

    /// Lays out the windows of `[..., positions, window]` along one axis, and adds their overlaps.
    pub fn overlap_add(&self, window: &Window) -> Result<Self> {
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
