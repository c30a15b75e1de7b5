//! Convolutions.

use super::activation::swish;
use super::named_activation::Activation;
use super::window::{AutoPad, Geometry, channels_first, channels_last, sizes};
use crate::mlx::Window;
use crate::ops::prelude::*;

pub const OPERATORS: &[Operator] = &[
    op("Conv", 1.., |node| {
        let x = node.tensor(0, FLOAT)?;
        let conv = Conv::new(node, true)?;
        node.computes(move |frame| conv.apply(frame, &frame[x]))
    })
    .limits(
        "`auto_pad` never trims the input, as the CPU provider can where a stride is well over the kernel",
    ),
    op("NhwcConv", 1.., |node| {
        let x = node.tensor(0, FLOAT)?;
        let conv = Conv::new(node, false)?;
        node.computes(move |frame| channels_last(&conv.apply(frame, &channels_first(&frame[x])?)?))
    })
    .domain("com.microsoft"),
    op("FusedConv", 1.., fused_conv).domain("com.microsoft"),
    op("ConvTranspose", 1.., conv_transpose),
    op("CausalConvWithState", 27.., causal_conv),
    op("Col2Im", 18.., col2im),
];

/// Adds a bias to a channels-last result, and gives it channels first.
pub fn biased(y: &Array, bias: Option<&Array>) -> Result<Array> {
    ensure!(
        bias.is_none_or(|bias| bias.shape() == &y.shape()[y.rank() - 1..]),
        "the bias is not one value per output"
    );
    channels_first(&y.affine(None, bias)?)
}

/// The window of channels-last weights.
pub fn kernel_of(weights: &Array) -> Result<&[i64]> {
    ensure!(weights.rank() > 2, "the weights {weights} have no window");
    Ok(&weights.shape()[1..weights.rank() - 1])
}

pub fn weights_last(node: &mut Binder) -> Result<Operand<Array>> {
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
    let x = node.tensor(0, FLOAT)?;
    let conv = Conv::new(node, true)?;
    let addend = node.optional_tensor(3, FLOAT)?;
    let parameters: Vec<f32> = node.attr_or("activation_params", Vec::new())?;
    let activation = node.optional_attr::<String>("activation")?;
    let activation =
        activation.map(|name| Activation::new(&name, |at| parameters.get(at).copied())).transpose()?;
    node.computes(move |frame| {
        let y = conv.apply(frame, &frame[x])?;
        let addend = frame.get(addend);
        ensure!(addend.is_none_or(|addend| addend.shape() == y.shape()), "Z does not have the shape of {y}");
        let y = y.affine(None, addend)?;
        activation.map_or(Ok(y.clone()), |activation| activation.apply(&y))
    })
}

fn conv_transpose(node: &mut Binder) -> Bound {
    let x = node.tensor(0, FLOAT)?;
    let bias = node.optional_tensor(2, FLOAT)?;
    let geometry = Geometry::new(node)?;
    let groups = node.attr_or("group", 1)?;
    let extra = sizes(node, "output_padding", 0)?;
    let wanted = sizes(node, "output_shape", 0)?;
    let weights = node.tensor(1, FLOAT)?;
    let outline = node.tensor(1, FLOAT)?;
    // An empty slice keeps the weights' window without their bytes.
    let outline = node.prepared(outline, "outline", |weights| weights.slice_axis(0, Span::new(0, 0)));
    let phasing = geometry.clone();
    let weights = node.prepared(weights, format!("phases {groups} {geometry:?}"), move |weights| {
        weights.phased_weights(&phasing.as_given(kernel_of(&channels_last(weights)?)?)?, groups)
    });
    node.computes(move |frame| {
        let x = &frame[x];
        let kernel = &frame[outline].shape()[2..];
        let rank = kernel.len();
        let mut windows = geometry.as_given(kernel)?;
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
    let x = node.tensor(0, FLOAT)?;
    let weights = weights_last(node)?;
    let bias = node.optional_tensor(2, FLOAT)?;
    let past = node.optional_tensor(3, FLOAT)?;
    let gated = node.choice("activation", &[("none", false), ("silu", true), ("swish", true)])?;
    let dilation: i64 = node.attr_or("dilation", 1)?;
    ensure!(dilation > 0, "dilation = {dilation} is not positive");
    node.wants_output(1);
    node.computes(move |frame| {
        let x = &frame[x];
        let weights = &frame[weights];
        let [batch, channels, length] = x.dims()?;
        let [outputs, size, inputs] = weights.dims()?;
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
        Ok(vec![if gated { swish(&y, 1.0)? } else { y }, present])
    })
}

fn col2im(node: &mut Binder) -> Bound {
    let x = node.tensor(0, NUMERIC)?;
    let image = node.ints(1)?;
    let block = node.ints(2)?;
    let geometry = Geometry::new(node)?;
    node.computes(move |frame| {
        let x = &frame[x];
        let image = &frame[image];
        let block = &frame[block];
        let valid = image.len() == block.len() && image.iter().all(|dim| (1..=i32::MAX.into()).contains(dim));
        ensure!(valid, "an image of {image:?} does not fit blocks of {block:?}");
        let windows = geometry.as_given(block)?;
        let counts: Shape =
            windows.iter().zip(image).map(|(window, &dim)| window.count(dim)).try_collect()?;
        let [batch, rows, columns] = x.dims()?;
        let area = shape::element_count(block)? as i64;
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
