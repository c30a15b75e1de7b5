//! Pooling.

use super::window::{Geometry, channels_first, channels_last, spatial_axes};
use crate::mlx::{IndexTuples, Window};
use crate::ops::prelude::*;

pub const OPERATORS: &[Operator] = &[
    op("MaxPool", 1.., max_pool).limits(SAME_PADDING),
    op("AveragePool", 1.., average_pool).limits(SAME_PADDING),
    op("LpPool", 2.., |node| {
        let p = norm_order(node)?;
        pool(node, FLOAT, move |x, _, windows| {
            let norms = |x: &Array| lp_norm(x, p, |powers| pooled(powers, windows, Reduction::Sum));
            Ok(vec![x.map_samples(2, norms)?])
        })
    })
    .limits(SAME_PADDING),
    op("MaxUnpool", 9.., max_unpool).limits("On a GPU, any one of several values with the same index wins"),
    op("GlobalAveragePool", 1.., |node| global_pool(node, Reduction::Mean)),
    op("GlobalMaxPool", 1.., |node| global_pool(node, Reduction::Max)),
    op("GlobalLpPool", 2.., |node| {
        let x = node.tensor(0, FLOAT)?;
        let p = norm_order(node)?;
        node.computes(move |frame| {
            lp_norm(&frame[x], p, |powers| powers.reduce(Reduction::Sum, &spatial_axes(powers)?, true))
        })
    }),
];

const SAME_PADDING: &str =
    "`auto_pad` ignores dilations, as on the CPU provider, but never trims the input, as that can";

fn global_pool(node: &mut Binder, reduction: Reduction) -> Bound {
    let x = node.tensor(0, FLOAT)?;
    node.computes(move |frame| frame[x].reduce(reduction, &spatial_axes(&frame[x])?, true))
}

pub fn norm_order(node: &mut Binder) -> Result<i64> {
    let p = node.attr_or("p", 2)?;
    ensure!(p > 0, "p = {p} is not positive");
    Ok(p)
}

/// The `p`-norm, in at least float32, of the elements that `sum` adds up.
pub fn lp_norm(x: &Array, p: i64, sum: impl Fn(&Array) -> Result<Array>) -> Result<Array> {
    let x = x.widen()?;
    match p {
        1 => sum(&x.abs()?),
        2 => sum(&x.square()?)?.sqrt(),
        _ => sum(&x.abs()?.pow(p)?)?.pow(1.0 / p as f64),
    }
}

/// The windows of a sliding pool.
pub struct Pool {
    geometry: Geometry,
    pub kernel: Vec<i64>,
    rounds_up: bool,
}

impl Pool {
    pub fn new(node: &mut Binder) -> Result<Self> {
        let geometry = Geometry::new(node)?;
        let kernel = geometry.kernel.clone().context("it has no kernel_shape")?;
        Ok(Self { geometry, kernel, rounds_up: node.attr_or("ceil_mode", false)? })
    }

    /// `build` gets the windows as declared, and then padded further where a last, partial one counts.
    /// The first one does even without `ceil_mode`, if it overhangs by under a stride.
    pub fn apply(
        &self,
        x: &Array,
        outputs: usize,
        build: impl Fn(&Array, &[Window], &[Window]) -> Result<Vec<Array>>,
    ) -> Result<Vec<Array>> {
        let declared = self.geometry.padded_by(x, &self.kernel, |window| window.size)?;
        let mut windows = declared.clone();
        let mut dims = Shape::from_slice(x.shape());
        for (window, dim) in windows.iter_mut().zip(&mut dims[2..]) {
            let room = *dim + window.before + window.after - window.extent();
            let mut last = room / window.stride;
            if self.rounds_up {
                last += i64::from(room % window.stride > 0);
                last -= i64::from(last * window.stride >= *dim + window.before);
            }
            ensure!(last >= -1, "a window of {} does not fit an axis of {dim}", window.extent());
            if last == 0 {
                // However wide a lone window is, what lies past the input need not be made.
                window.size = window.size.min((*dim + window.before - 1) / window.dilation + 1).max(1);
            }
            window.after = (last * window.stride + window.extent() - *dim - window.before).max(0);
            *dim = last + 1;
        }
        if dims.contains(&0) {
            return Ok(vec![Array::full(&dims, x.dtype(), 0)?; outputs]);
        }
        build(x, &declared, &windows)
    }
}

fn pool(
    node: &mut Binder,
    types: Types,
    build: impl Fn(&Array, &[Window], &[Window]) -> Result<Vec<Array>> + 'static,
) -> Bound {
    let x = node.tensor(0, types)?;
    let pool = Pool::new(node)?;
    let outputs = node.output_count();
    node.computes(move |frame| pool.apply(&frame[x], outputs, &build))
}

pub fn pooled(x: &Array, windows: &[Window], reduction: Reduction) -> Result<Array> {
    let fill = if reduction == Reduction::Max { x.dtype().extremes().0 } else { 0.into() };
    channels_first(&channels_last(x)?.pool(windows, reduction, fill)?)
}

fn average_pool(node: &mut Binder) -> Bound {
    let counts_padding = node.attr_or("count_include_pad", false)?;
    pool(node, FLOAT, move |x, declared, windows| Ok(vec![averages(x, declared, windows, counts_padding)?]))
}

pub fn averages(x: &Array, declared: &[Window], windows: &[Window], counts_padding: bool) -> Result<Array> {
    let x = x.widen()?;
    let sums = pooled(&x, windows, Reduction::Sum)?;
    let mut common = 1.0;
    let mut divisors = Vec::new();
    // Padding as declared may count, but never what `ceil_mode` adds to it.
    for (axis, window) in (2..).zip(declared) {
        let (before, after) = if counts_padding { (window.before, window.after) } else { (0, 0) };
        let low = -before;
        let high = x.shape()[axis] + after;
        let count = |position: i64| {
            let start = position * window.stride - window.before;
            let below =
                |end: i64| ((end - start + window.dilation - 1) / window.dilation).clamp(0, window.size);
            (below(high) - below(low)).max(1)
        };
        let counts = (0..sums.shape()[axis]).map(count);
        if let Ok(count) = counts.clone().all_equal_value() {
            common *= count as f64;
        } else {
            let dims = [&sums.shape()[axis..=axis], &vec![1; x.rank() - axis - 1]].concat();
            divisors.push(Array::from_tensor(&Tensor::new(x.dtype(), &dims, counts)?)?);
        }
    }
    if common != 1.0 || divisors.is_empty() {
        divisors.push(Array::scalar(x.dtype(), common)?);
    }
    sums.div(divisors[1..].iter().try_fold(divisors[0].clone(), |all, one| all.mul(one))?)
}

fn max_pool(node: &mut Binder) -> Bound {
    let column_major = node.attr_or("storage_order", false)?;
    let wants_indices = node.wants_output(1);
    pool(node, NUMERIC, move |x, _, windows| {
        let mut results = vec![pooled(x, windows, Reduction::Max)?];
        if wants_indices {
            let spatial = &x.shape()[2..];
            let area = shape::element_count(spatial)? as i64;
            let planes = x.dim(0)? * x.dim(1)?;
            let mut best = x.places_of_maxima(&results[0], windows)?;
            if column_major {
                let places = Array::iota(area, DType::I64)?;
                let reversed: Shape = (0..spatial.len() as i64).rev().collect();
                let renumbered =
                    places.reshape(&spatial.iter().copied().rev().collect_vec())?.transpose(&reversed)?;
                best = renumbered.reshape(&[-1])?.take(&best, 0)?;
            }
            let offsets = Array::iota(planes, DType::I64)?
                .mul(area)?
                .reshape(&[&x.shape()[..2], &vec![1; spatial.len()]].concat())?;
            results.push(best.add(offsets)?);
        }
        Ok(results)
    })
}

fn max_unpool(node: &mut Binder) -> Bound {
    let x = node.tensor(0, FLOAT)?;
    let indices = node.tensor(1, INDEX)?;
    let wanted = node.optional_ints(2)?;
    let geometry = Geometry::new(node)?;
    let kernel = geometry.kernel.clone().context("it has no kernel_shape")?;
    node.computes(move |frame| {
        let x = &frame[x];
        let indices = &frame[indices];
        ensure!(indices.shape() == x.shape(), "the indices {indices} do not have the shape of {x}");
        let mut dims = x.shape().to_vec();
        for (window, dim) in geometry.windows(x, &kernel)?.iter().zip(&mut dims[2..]) {
            *dim = window.reach(*dim);
        }
        let dims = frame.get(wanted).unwrap_or(&dims);
        ensure!(dims.len() == x.rank(), "output_shape {dims:?} does not have the rank of {x}");
        let flat = [shape::element_count(dims)? as i64];
        let positions =
            IndexTuples::along(&indices.within(0..=flat[0] - 1, "index")?.reshape(&[-1])?, &flat, 0)?;
        Array::full(&flat, x.dtype(), 0)?.scatter(&positions, &x.reshape(&[-1])?, None)?.reshape(dims)
    })
}
