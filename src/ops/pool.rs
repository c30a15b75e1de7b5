//! Pooling.

use super::prelude::*;
use super::window::{Geometry, channels_first, channels_last};
use crate::mlx::Window;

pub const OPERATORS: &[Operator] = &[
    op("MaxPool", 1.., max_pool),
    op("GlobalAveragePool", 1.., |node| {
        let x = node.tensor(0, FLOAT)?;
        node.computes(move |frame| {
            frame[x].reduce(Reduction::Mean, &(2..frame[x].rank() as i64).collect_vec(), true)
        })
    }),
];

/// Pads further so that a last, partial window counts, unless it would start past the input.
fn round_up(windows: &mut [Window], spatial: &[i64]) {
    for (window, &dim) in windows.iter_mut().zip(spatial) {
        let room = dim + window.before + window.after - window.extent();
        let mut last = (room + window.stride - 1).div_euclid(window.stride).max(0);
        if last > 0 && last * window.stride >= dim + window.before {
            last -= 1;
        }
        window.after = (last * window.stride + window.extent() - dim - window.before).max(0);
    }
}

fn max_pool(node: &mut Binder) -> Bound {
    let (x, geometry) = (node.tensor(0, NUMERIC)?, Geometry::new(node)?);
    let kernel = geometry.kernel.clone().context("it has no kernel_shape")?;
    let (ceil, column_major) = (node.attr_or("ceil_mode", false)?, node.attr_or("storage_order", false)?);
    let wants_indices = node.wants_output(1);
    node.computes(move |frame| {
        let x = &frame[x];
        let mut windows = geometry.windows(x, &kernel)?;
        let spatial = &x.shape()[2..];
        if ceil {
            round_up(&mut windows, spatial);
        }
        let within: Shape = (1 + kernel.len() as i64..).take(kernel.len()).collect();
        let values = channels_last(x)?.windows(&windows, x.dtype().extremes().0)?;
        let mut results = vec![channels_first(&values.reduce(Reduction::Max, &within, false)?)?];
        if wants_indices {
            let (area, planes) = (shape::element_count(spatial)? as i64, x.dim(0)? * x.dim(1)?);
            let places = Array::iota(area, DType::I64)?;
            let candidates = places.reshape(&[&[1], spatial, &[1]].concat())?.windows(&windows, area - 1)?;
            let is_best = values.less(values.reduce(Reduction::Max, &within, true)?)?.not()?;
            let mut best =
                candidates.keep_where(&is_best, area - 1)?.reduce(Reduction::Min, &within, false)?;
            if column_major {
                let reversed: Shape = (0..spatial.len() as i64).rev().collect();
                let renumbered =
                    places.reshape(&spatial.iter().copied().rev().collect_vec())?.transpose(&reversed)?;
                best = renumbered.reshape(&[-1])?.take(&best, 0)?;
            }
            let offsets = Array::iota(planes, DType::I64)?
                .mul(area)?
                .reshape(&[&x.shape()[..2], &vec![1; spatial.len()]].concat())?;
            results.push(channels_first(&best)?.add(offsets)?);
        }
        Ok(results)
    })
}
