//! Convolution whose windows bend by given offsets.

use super::conv::{biased, kernel_of, weights_last};
use super::window::Geometry;
use crate::mlx::Window;
use crate::ops::prelude::*;

pub const OPERATORS: &[Operator] = &[op("DeformConv", 19.., deform_conv)];

fn deform_conv(node: &mut Binder) -> Bound {
    let x = node.tensor(0, FLOAT)?;
    let weights = weights_last(node)?;
    let offsets = node.tensor(2, FLOAT)?;
    let bias = node.optional_tensor(3, FLOAT)?;
    let mask = node.optional_tensor(4, FLOAT)?;
    let geometry = Geometry::new(node)?;
    let groups = node.attr_or("group", 1)?;
    let fields: i64 = node.attr_or("offset_group", 1)?;
    node.computes(move |frame| {
        let x = &frame[x];
        let weights = &frame[weights];
        let offsets = &frame[offsets];
        let kernel = kernel_of(weights)?;
        let windows = geometry.windows(x, kernel)?;
        let batch = x.dim(0)?;
        let channels = x.dim(1)?;
        let spatial = &x.shape()[2..];
        ensure!(
            fields > 0 && channels % fields == 0,
            "{channels} channels do not split into {fields} offset groups"
        );
        let counts: Shape =
            windows.iter().zip(spatial).map(|(window, &dim)| window.count(dim)).try_collect()?;
        let taps = shape::element_count(kernel)? as i64;
        let rank = kernel.len() as i64;
        // Both become `[batch, fields, positions..., window..., parts]`.
        let by_tap = |values: &Array, parts: i64| {
            let dims = [&[batch, shape::element_count(&[fields, taps, parts])? as i64], &*counts].concat();
            ensure!(values.shape() == dims, "the offsets or mask {values} are not {dims:?}");
            let split = values.widen()?.reshape(&[&[batch, fields, taps * parts], &*counts].concat())?;
            split.move_axis(2, -1)?.reshape(&[&[batch, fields], &*counts, kernel, &[parts]].concat())
        };
        let offsets = by_tap(offsets, rank)?;
        let mut coordinates = Vec::new();
        for (axis, window) in (0..).zip(&windows) {
            let along = |count, axes_after| {
                Array::iota(count, offsets.dtype())?
                    .reshape(&[&[count], &*vec![1; axes_after as usize]].concat())
            };
            let starts =
                along(counts[axis as usize], 2 * rank - axis)?.mul(window.stride)?.sub(window.before)?;
            let grid = starts.add(along(window.size, rank - axis)?.mul(window.dilation)?)?;
            coordinates.push(grid.add(offsets.slice_axis(-1, Span::new(axis, 1))?)?);
        }
        let planes = x.reshape(&[batch, fields, channels / fields, shape::element_count(spatial)? as i64])?;
        let mask = frame.get(mask).map(|mask| by_tap(mask, 1)).transpose()?;
        let samples =
            interpolate(&planes.matrix_transpose()?, spatial, &coordinates)?.affine(mask.as_ref(), None)?;
        let positions = shape::element_count(&counts)? as i64;
        let patches =
            samples.cast(x.dtype())?.move_axis(1, -2)?.reshape(&[batch, positions * taps, channels])?;
        let flat = weights.reshape(&[weights.dim(0)?, taps, weights.dim(-1)?])?;
        let y = patches.conv(
            &flat,
            &[Window { size: taps, stride: taps, dilation: 1, before: 0, after: 0 }],
            groups,
        )?;
        biased(&y.reshape(&[&[batch], &*counts, &[weights.dim(0)?]].concat())?, frame.get(bias))
    })
}

/// Samples `[batch, fields, places, channels]`, whose places form a grid of `spatial`, linearly and
/// with zeros outside. Each axis's coordinates are `[batch, fields, ..., 1]`.
fn interpolate(planes: &Array, spatial: &[i64], coordinates: &[Array]) -> Result<Array> {
    let dtype = coordinates[0].dtype();
    let mut corners = vec![(Array::scalar(DType::I64, 0)?, Array::scalar(dtype, 1)?)];
    for (coordinate, &dim) in coordinates.iter().zip(spatial) {
        let mut longer = Vec::new();
        for place in [coordinate.floor()?, coordinate.floor()?.add(1)?] {
            let inside = place.greater_equal(0)?.and(place.less(dim)?)?;
            let share = coordinate.sub(&place)?.abs()?.neg()?.add(1)?.keep_where(&inside, 0)?;
            let place = place.keep_where(&inside, 0)?.cast(DType::I64)?;
            for (index, weight) in &corners {
                longer.push((index.mul(dim)?.add(&place)?, weight.mul(&share)?));
            }
        }
        corners = longer;
    }
    let mut dims = Shape::from_slice(coordinates[0].shape());
    let flat = [dims[0], dims[1], shape::element_count(&dims[2..])? as i64, 1];
    *dims.last_mut().expect("it has a batch axis") = planes.dim(-1)?;
    corners.iter().try_fold(Array::scalar(dtype, 0)?, |sum, (index, weight)| {
        sum.add(planes.take_along(&index.reshape(&flat)?, 2)?.reshape(&dims)?.mul(weight)?)
    })
}
