//! Convolutions.

use super::named_activation::Activation;
use super::window::{AutoPad, Geometry, channels_first, channels_last, sizes};
use crate::mlx::Window;
use crate::ops::panels::{Weights, packable};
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
    weights: Weights,
    bias: Option<Operand<Array>>,
    geometry: Geometry,
    groups: i64,
}

impl Conv {
    fn new(node: &mut Binder, channels_are_first: bool) -> Result<Self> {
        let groups = node.attr_or("group", 1)?;
        let given = node.tensor(1, FLOAT)?;
        let mut dims = packable(node, 1).filter(|dims| dims.len() > 2);
        let weights = if channels_are_first {
            dims.iter_mut().for_each(|dims| dims[1..].rotate_left(1));
            Weights::arranged(node, given, "channels last", dims, groups, channels_last)
        } else {
            Weights::arranged(node, given, "as given", dims, groups, |x| Ok(x.clone()))
        };
        Ok(Self { weights, bias: node.optional_tensor(2, FLOAT)?, geometry: Geometry::new(node)?, groups })
    }

    fn apply(&self, frame: &Frame, x: &Array) -> Result<Array> {
        let weights = &self.weights.get(frame)?;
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

/// A transposed convolution's windows, if it can be an ordinary one for each phase. That pads the input
/// with zeros, so the weights must be known to be finite.
fn phased_windows(node: &Binder, geometry: &Geometry) -> Result<Option<Vec<Window>>> {
    let Some(weights) = node.constant(1).filter(|weights| weights.shape.len() > 2) else { return Ok(None) };
    let windows = geometry.as_given(&weights.shape[2..])?;
    let is_exact = Window::split_into_phases(&windows) && weights.load()?.is_finite();
    Ok(is_exact.then_some(windows))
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
    let phases = phased_windows(node, &geometry)?;
    let is_phased = phases.is_some();
    let dims = packable(node, 1)
        .zip(phases.as_ref())
        .map(|(dims, windows)| Window::phased_dims(windows, &dims, groups));
    let key = format!("transposed, in {groups} groups, by {phases:?}");
    let weights = Weights::arranged(node, weights, &key, dims, groups, move |weights| {
        kernel_of(weights)?;
        match &phases {
            Some(windows) => weights.phased_weights(windows, groups),
            None => weights.spreading_weights(groups),
        }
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
        let x = channels_last(x)?;
        let weights = &weights.get(frame)?;
        let y = if is_phased {
            x.conv_transpose(weights, &windows, groups)?
        } else {
            x.spread(weights, &windows)?
        };
        biased(&y, frame.get(bias))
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
        let blocks = x.reshape(&[&[batch * (rows / area)], &**block, &counts].concat())?;
        let planes = blocks.map_samples(3, |blocks| {
            let mut y = blocks.widen()?;
            for (axis, (window, &dim)) in (1..).zip(windows.iter().zip(image)) {
                // Each axis of the positions comes before its axis of the block.
                let pairs = y.move_axis(1 + windows.len() as i64, axis)?;
                y = pairs.add_windows(axis as usize, window)?.crop(axis, window.before, dim)?;
            }
            Ok(y)
        })?;
        planes.reshape(&[&[batch, rows / area], &**image].concat())
    })
}
