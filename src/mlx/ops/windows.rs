//! Sliding windows, on channels-last arrays: `[batch, spatial..., channels]`.

use anyhow::{Result, ensure};
use itertools::Itertools;

use crate::ir::shape::{self, Span};
use crate::ir::{DType, Shape};
use crate::mlx::backend::cpu;
use crate::mlx::{Array, Cost, IntoArray, Reduction, Window};

/// Windows up to this area are reduced in one kernel. Larger ones go one axis at a time.
const MOST_UNSEPARATED: i64 = 9;

/// The positions of one piece of a sliding window's work.
#[derive(Clone)]
pub struct WindowPiece {
    /// What they read of the batch and of each spatial axis.
    spans: Vec<Span>,
    pub windows: Vec<Window>,
}

impl WindowPiece {
    /// The part that the piece reads of the input, or of an array with the same positions.
    pub fn of(&self, x: &Array) -> Result<Array> {
        x.slice(&[&self.spans[..], &[Span::new(0, x.dim(-1)?)]].concat())
    }

    /// The piece for some positions along `axis`, which this one has whole.
    fn narrowed(&self, axis: usize, positions: Span) -> Self {
        let mut piece = self.clone();
        if axis == 0 {
            piece.spans[0] = positions;
            return piece;
        }
        let dim = self.spans[axis].len;
        let window = &mut piece.windows[axis - 1];
        let start = positions.start * window.stride - window.before;
        let reach = (positions.len - 1) * window.stride + window.extent();
        let first = start.clamp(0, dim);
        let len = (start + reach).clamp(0, dim) - first;
        window.before = (-start).clamp(0, reach);
        window.after = reach - window.before - len;
        piece.spans[axis] = Span::new(first, len);
        piece
    }

    /// `counts` has the positions along the batch and each spatial axis, and `cost` is that of one.
    fn split(
        &self,
        axis: usize,
        counts: &[i64],
        cost: Cost,
        compute: &dyn Fn(&Self) -> Result<Array>,
    ) -> Result<Array> {
        let Some(&count) = counts.get(axis) else { return compute(self) };
        let each = cost.times(counts[axis + 1..].iter().product());
        Array::in_pieces(count, each, axis as i64, |span| {
            let piece = if span.len == count { self.clone() } else { self.narrowed(axis, span) };
            if span.len == 1 { piece.split(axis + 1, counts, cost, compute) } else { compute(&piece) }
        })
    }
}

impl Array {
    pub(super) fn window_counts(&self, windows: &[Window]) -> Result<Shape> {
        ensure!(self.rank() == windows.len() + 2, "a window with {} axes does not fit {self}", windows.len());
        windows.iter().zip(&self.shape()[1..]).map(|(window, &dim)| window.count(dim)).collect()
    }

    /// Joins what `compute` gives for pieces of the windows' positions, each of which has `cost`.
    pub fn over_windows(
        &self,
        windows: &[Window],
        cost: Cost,
        compute: impl Fn(&WindowPiece) -> Result<Self>,
    ) -> Result<Self> {
        let counts = [&[self.dim(0)?], &*self.window_counts(windows)?].concat();
        let spans = Span::whole(&self.shape()[..self.rank() - 1]).to_vec();
        WindowPiece { spans, windows: windows.to_vec() }.split(0, &counts, cost, &compute)
    }

    /// The axes of [`Self::windows`] that lie within one window.
    pub fn axes_within(windows: &[Window]) -> Shape {
        (1 + windows.len() as i64..).take(windows.len()).collect()
    }

    /// The sum or the maximum of each window, with `fill` in the padding, which must change neither.
    pub fn pool(&self, windows: &[Window], reduction: Reduction, fill: impl IntoArray) -> Result<Self> {
        let fill = fill.into_array(self.dtype())?;
        if let Some(fast) = cpu::pool(self, windows, &self.window_counts(windows)?, reduction, &fill)? {
            return Ok(fast);
        }
        let area = windows.iter().fold(1i64, |area, window| area.saturating_mul(window.size));
        if area > MOST_UNSEPARATED && windows.iter().filter(|window| window.size > 1).count() > 1 {
            let mut pooled = self.clone();
            for (axis, &window) in windows.iter().enumerate() {
                let mut along_one = vec![Window::UNIT; windows.len()];
                along_one[axis] = window;
                pooled = pooled.pool(&along_one, reduction, &fill)?;
            }
            return Ok(pooled);
        }
        let row_bytes = self.dim(-1)? as u64 * self.dtype().size() as u64;
        let operations = (area as u64).saturating_mul(row_bytes);
        // Windows without gaps are only a view, but even that has a limit on its elements.
        let laid_out = if windows.iter().any(Window::has_gaps) { operations } else { operations / 32 };
        let cost = Cost { scratch_bytes: laid_out.max(row_bytes), operations, fewest: 1 };
        self.over_windows(windows, cost, |piece| {
            piece.of(self)?.windows(&piece.windows, &fill)?.reduce(
                reduction,
                &Self::axes_within(windows),
                false,
            )
        })
    }

    /// For each of the `maxima` of our windows, the first place in its plane that holds it. Unlike elsewhere
    /// here, all three arrays have their channels first.
    pub fn places_of_maxima(&self, maxima: &Self, windows: &[Window]) -> Result<Self> {
        if let Some(fast) = cpu::places_of_maxima(self, maxima, windows)? {
            return Ok(fast);
        }
        let x = self.move_axis(1, -1)?;
        let sides = &self.shape()[2..];
        let area = shape::element_count(sides)? as i64;
        let places = Self::iota(area, DType::I64)?.reshape(&[&[1], sides, &[1]].concat())?;
        let places = places.broadcast_to(&x.shape_with(x.rank() - 1, 1))?;
        let within = Self::axes_within(windows);
        let candidates = windows.iter().fold(x.dim(-1)?, |count, window| count.saturating_mul(window.size));
        let best = x.over_windows(windows, Cost::scratch(2 * size_of::<i64>()).times(candidates), |piece| {
            let values = piece.of(&x)?.windows(&piece.windows, x.dtype().extremes().0)?;
            let is_best = values.less(values.reduce(Reduction::Max, &within, true)?)?.not()?;
            let candidates = piece.of(&places)?.windows(&piece.windows, area - 1)?;
            candidates.keep_where(&is_best, area - 1)?.reduce(Reduction::Min, &within, false)
        });
        best?.move_axis(-1, 1)
    }

    pub(super) fn padded_for(&self, windows: &[Window], fill: impl IntoArray) -> Result<Self> {
        let widths = windows.iter().map(|window| (window.before, window.after));
        self.pad(&[(0, 0)].into_iter().chain(widths).chain([(0, 0)]).collect_vec(), fill)
    }

    /// `[batch, positions..., window..., channels]`, with `fill` in the padding: a view, unless dilated.
    pub fn windows(&self, windows: &[Window], fill: impl IntoArray) -> Result<Self> {
        let counts = self.window_counts(windows)?;
        let padded = self.padded_for(windows, fill)?;
        let stride =
            |axis: usize| padded.shape()[axis + 1..].iter().fold(1i64, |all, &dim| all.saturating_mul(dim));
        let mut dims = vec![self.dim(0)?];
        let mut strides = vec![stride(0)];
        for (axis, window) in windows.iter().enumerate() {
            dims.push(counts[axis]);
            strides.push(stride(axis + 1).saturating_mul(window.stride));
        }
        for (axis, window) in windows.iter().enumerate() {
            dims.push(window.size);
            strides.push(stride(axis + 1).saturating_mul(window.dilation));
        }
        dims.push(self.dim(-1)?);
        strides.push(1);
        let view = padded.strided(&dims, &strides)?;
        // MLX's reductions write past their result when dilated windows interleave in memory.
        if windows.iter().any(Window::has_gaps) { view.contiguous()?.launched() } else { Ok(view) }
    }
}
