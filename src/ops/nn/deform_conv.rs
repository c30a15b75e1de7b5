//! Convolution whose windows bend by given offsets.

use super::conv::{biased, kernel_of, weights_last};
use super::window::Geometry;
use crate::mlx::{Pixels, Window};
use crate::ops::prelude::*;
use crate::ops::vision::grid::linear_taps;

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
    let convolve = move |frame: &Frame, x: &Array, offsets: &Array, mask: Option<&Array>| {
        let weights = &frame[weights];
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
        // Each offset group is sampled as an image of its own.
        let planes = x.widen()?.reshape(&[&[batch * fields, channels / fields], spatial].concat())?;
        let points = [&[batch, fields], &*counts, kernel].concat();
        let sample = |coordinate: &Array| {
            // What is not finite reads zeros too.
            let finite = coordinate.keep_where(&coordinate.abs()?.less(f64::INFINITY)?, -2)?;
            linear_taps(&finite.reshape(&points)?)
        };
        let neighbours: Vec<_> = coordinates.iter().map(sample).try_collect()?;
        let images = [&points[..2], &vec![1; 2 * kernel.len()]].concat();
        let mask = mask.map(|mask| by_tap(mask, 1)).transpose()?;
        let samples =
            Pixels::new(&planes)?.sample_in_order(&images, &neighbours)?.affine(mask.as_ref(), None)?;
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
    };
    node.computes(move |frame| {
        let x = &frame[x];
        let offsets = &frame[offsets];
        let mask = frame.get(mask);
        let batch = x.dim(0)?;
        for part in [offsets].into_iter().chain(mask) {
            ensure!(part.dim(0)? == batch, "the offsets or mask {part} do not have the batch of {x}");
        }
        // Every tap of every window is sampled, and the samples are laid out once more.
        let taps = shape::element_count(kernel_of(&frame[weights])?)?;
        let scratch_bytes = (2 * taps).saturating_mul(x.nbytes() / batch.max(1) as usize);
        Array::by_samples(batch, scratch_bytes, |span| {
            let mask = mask.map(|mask| mask.slice_axis(0, span)).transpose()?;
            convolve(frame, &x.slice_axis(0, span)?, &offsets.slice_axis(0, span)?, mask.as_ref())
        })
    })
}
