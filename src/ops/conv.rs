//! Convolutions.

use super::named_activation::{Activation, silu};
use super::prelude::*;
use super::window::{AutoPad, Geometry, channels_first, channels_last, sizes};
use crate::mlx::Window;

pub const OPERATORS: &[Operator] = &[
    op("Conv", 1.., |node| {
        let (x, conv) = (node.tensor(0, FLOAT)?, Conv::new(node, true)?);
        node.computes(move |frame| conv.apply(frame, &frame[x]))
    }),
    op("NhwcConv", 1.., |node| {
        let (x, conv) = (node.tensor(0, FLOAT)?, Conv::new(node, false)?);
        node.computes(move |frame| channels_last(&conv.apply(frame, &channels_first(&frame[x])?)?))
    })
    .domain("com.microsoft"),
    op("FusedConv", 1.., fused_conv).domain("com.microsoft"),
    op("ConvTranspose", 1.., conv_transpose),
    op("CausalConvWithState", 27.., causal_conv),
    op("DeformConv", 19.., deform_conv),
    op("Col2Im", 18.., col2im),
];

/// Adds a bias to a channels-last result, and gives it channels first.
fn biased(y: &Array, bias: Option<&Array>) -> Result<Array> {
    ensure!(
        bias.is_none_or(|bias| bias.shape() == &y.shape()[y.rank() - 1..]),
        "the bias is not one value per output"
    );
    channels_first(&y.affine(None, bias)?)
}

/// The window of channels-last weights.
fn kernel_of(weights: &Array) -> Result<&[i64]> {
    ensure!(weights.rank() > 2, "the weights {weights} have no window");
    Ok(&weights.shape()[1..weights.rank() - 1])
}

fn weights_last(node: &mut Binder) -> Result<Operand<Array>> {
    let weights = node.tensor(1, FLOAT)?;
    Ok(node.prepared(weights, "channels last", channels_last))
}

struct Conv {
    weights: Operand<Array>,
    bias: Option<Operand<Array>>,
    geometry: Geometry,
    groups: i64,
}

impl Conv {
    fn new(node: &mut Binder, channels_are_first: bool) -> Result<Self> {
        Ok(Self {
            weights: if channels_are_first { weights_last(node)? } else { node.tensor(1, FLOAT)? },
            bias: node.optional_tensor(2, FLOAT)?,
            geometry: Geometry::new(node)?,
            groups: node.attr_or("group", 1)?,
        })
    }

    fn apply(&self, frame: &Frame, x: &Array) -> Result<Array> {
        let weights = &frame[self.weights];
        let windows = self.geometry.windows(x, kernel_of(weights)?)?;
        biased(&channels_last(x)?.conv(weights, &windows, self.groups)?, frame.get(self.bias))
    }
}

fn fused_conv(node: &mut Binder) -> Bound {
    let (x, conv, addend) = (node.tensor(0, FLOAT)?, Conv::new(node, true)?, node.optional_tensor(3, FLOAT)?);
    let parameters: Vec<f32> = node.attr_or("activation_params", Vec::new())?;
    let activation = node.optional_attr::<String>("activation")?;
    let activation =
        activation.map(|name| Activation::new(&name, |at| parameters.get(at).copied())).transpose()?;
    node.computes(move |frame| {
        let (y, addend) = (conv.apply(frame, &frame[x])?, frame.get(addend));
        ensure!(addend.is_none_or(|addend| addend.shape() == y.shape()), "Z does not have the shape of {y}");
        let y = y.affine(None, addend)?;
        activation.map_or(Ok(y.clone()), |activation| activation.apply(&y))
    })
}

fn conv_transpose(node: &mut Binder) -> Bound {
    let (x, bias) = (node.tensor(0, FLOAT)?, node.optional_tensor(2, FLOAT)?);
    let (geometry, groups) = (Geometry::new(node)?, node.attr_or("group", 1)?);
    let (extra, wanted) = (sizes(node, "output_padding", 0)?, sizes(node, "output_shape", 0)?);
    let (weights, outline) = (node.tensor(1, FLOAT)?, node.tensor(1, FLOAT)?);
    // An empty slice keeps the weights' window without their bytes.
    let outline = node.prepared(outline, "outline", |weights| weights.slice_axis(0, Span::new(0, 0)));
    let phasing = geometry.clone();
    let weights = node.prepared(weights, format!("phases {groups} {geometry:?}"), move |weights| {
        weights.phased_weights(&phasing.as_given(kernel_of(&channels_last(weights)?)?)?, groups)
    });
    node.computes(move |frame| {
        let (x, kernel) = (&frame[x], &frame[outline].shape()[2..]);
        let (rank, mut windows) = (kernel.len(), geometry.as_given(kernel)?);
        ensure!(x.rank() == rank + 2, "a kernel of {kernel:?} does not fit {x}");
        let wanted = if wanted.len() == rank + 2 { &wanted[2..] } else { &wanted[..] };
        ensure!(
            [extra.len(), wanted.len()].iter().all(|len| [0, rank].contains(len)),
            "output_padding and output_shape do not have {rank} axes"
        );
        for (axis, (window, &dim)) in windows.iter_mut().zip(&x.shape()[2..]).enumerate() {
            let extra = extra.get(axis).copied().unwrap_or(0);
            let whole = Window { before: 0, after: 0, ..*window }.reach(dim) + extra;
            let size = match (wanted.get(axis), geometry.auto_pad) {
                (Some(&size), _) => size,
                (None, AutoPad::SameUpper | AutoPad::SameLower) => whole.min(dim * window.stride),
                (None, AutoPad::Valid) => whole,
                (None, AutoPad::Explicit) => {
                    window.after -= extra;
                    continue;
                }
            };
            window.before = ((whole - size).max(0) + i64::from(geometry.auto_pad != AutoPad::SameUpper)) / 2;
            window.after = whole - extra - size - window.before;
        }
        biased(&channels_last(x)?.conv_transpose(&frame[weights], &windows, groups)?, frame.get(bias))
    })
}

fn causal_conv(node: &mut Binder) -> Bound {
    let (x, weights) = (node.tensor(0, FLOAT)?, weights_last(node)?);
    let (bias, past) = (node.optional_tensor(2, FLOAT)?, node.optional_tensor(3, FLOAT)?);
    let gated = node.choice("activation", &[("none", false), ("silu", true), ("swish", true)])?;
    let dilation: i64 = node.attr_or("dilation", 1)?;
    ensure!(dilation > 0, "dilation = {dilation} is not positive");
    node.wants_output(1);
    node.computes(move |frame| {
        let (x, weights) = (&frame[x], &frame[weights]);
        let ([batch, channels, length], [outputs, size, inputs]) = (x.dims()?, weights.dims()?);
        ensure!(outputs == channels && inputs == 1 && size > 0, "the weights are not one kernel per channel");
        let dims = [batch, channels, (size - 1).saturating_mul(dilation)];
        let past =
            frame.get(past).map_or_else(|| Array::full(&dims, x.dtype(), 0), |past| Ok(past.clone()))?;
        ensure!(past.shape() == dims, "the past state {past} is not {dims:?}");
        let all = Array::concat(&[&channels_last(&past)?, &channels_last(x)?], 1)?;
        let window = Window { size, stride: 1, dilation: dilation.min(dims[2].max(1)), before: 0, after: 0 };
        let y = if x.size() == 0 { channels_last(x)? } else { all.conv(weights, &[window], channels)? };
        let y = biased(&y, frame.get(bias))?;
        let present = channels_first(&all.slice_axis(1, Span::new(length, dims[2]))?)?;
        Ok(vec![if gated { silu(&y)? } else { y }, present])
    })
}

fn deform_conv(node: &mut Binder) -> Bound {
    let (x, weights, offsets) = (node.tensor(0, FLOAT)?, weights_last(node)?, node.tensor(2, FLOAT)?);
    let (bias, mask) = (node.optional_tensor(3, FLOAT)?, node.optional_tensor(4, FLOAT)?);
    let (geometry, groups) = (Geometry::new(node)?, node.attr_or("group", 1)?);
    let fields: i64 = node.attr_or("offset_group", 1)?;
    node.computes(move |frame| {
        let (x, weights, offsets) = (&frame[x], &frame[weights], &frame[offsets]);
        let kernel = kernel_of(weights)?;
        let windows = geometry.windows(x, kernel)?;
        let (batch, channels, spatial) = (x.dim(0)?, x.dim(1)?, &x.shape()[2..]);
        ensure!(
            fields > 0 && channels % fields == 0,
            "{channels} channels do not split into {fields} offset groups"
        );
        let counts: Shape =
            windows.iter().zip(spatial).map(|(window, &dim)| window.count(dim)).try_collect()?;
        let (taps, rank) = (shape::element_count(kernel)? as i64, kernel.len() as i64);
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

fn col2im(node: &mut Binder) -> Bound {
    let (x, image, block) = (node.tensor(0, NUMERIC)?, node.ints(1)?, node.ints(2)?);
    let geometry = Geometry::new(node)?;
    node.computes(move |frame| {
        let (x, image, block) = (&frame[x], &frame[image], &frame[block]);
        let valid = image.len() == block.len() && image.iter().all(|dim| (1..=i32::MAX.into()).contains(dim));
        ensure!(valid, "an image of {image:?} does not fit blocks of {block:?}");
        let windows = geometry.as_given(block)?;
        let counts: Shape =
            windows.iter().zip(image).map(|(window, &dim)| window.count(dim)).try_collect()?;
        let ([batch, rows, columns], area) = (x.dims()?, shape::element_count(block)? as i64);
        let fits = rows % area == 0 && columns as usize == shape::element_count(&counts)?;
        ensure!(fits, "{x} does not hold {counts:?} blocks of {block:?}");
        let mut y = x.widen()?.reshape(&[&[batch, rows / area], &**block, &counts].concat())?;
        for (axis, (&window, &dim)) in windows.iter().zip(image).enumerate() {
            let blocks = y.move_axis((2 + windows.len() - axis) as i64, -1)?.move_axis(2, -1)?;
            // The padding after the image also covers what the last block leaves over.
            let after = window.after + window.reach(counts[axis]) - dim;
            y = blocks.overlap_add(&Window { after, ..window })?;
        }
        Ok(y)
    })
}
