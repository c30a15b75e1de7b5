//! Experimental operators that ONNX has dropped, but that old models have and ONNX Runtime still runs.

use crate::ops::common::unary;
use crate::ops::nn::activation::softplus;
use crate::ops::prelude::*;

pub const OPERATORS: &[Operator] = &[
    op("Affine", 1.., |node| alpha_beta(node, |x, alpha, beta| x.mul(alpha)?.add(beta))),
    op("ScaledTanh", 1.., |node| alpha_beta(node, |x, alpha, beta| x.mul(beta)?.tanh()?.mul(alpha))),
    op("ParametricSoftplus", 1.., |node| {
        alpha_beta(node, |x, alpha, beta| softplus(&x.mul(beta)?)?.mul(alpha))
    }),
    op("Scale", 1.., |node| {
        let scale = node.attr_or("scale", 1.0)?;
        unary(node, FLOAT, move |x| x.scale(scale))
    }),
    op("ImageScaler", 1.., image_scaler),
    op("Crop", 1.., crop),
    op("DynamicSlice", 1.., crate::ops::tensor::slice::slice),
];

fn alpha_beta(node: &mut Binder, f: fn(&Array, f32, f32) -> Result<Array>) -> Bound {
    let alpha = node.attr("alpha")?;
    let beta = node.attr("beta")?;
    unary(node, FLOAT, move |x| f(x, alpha, beta))
}

fn image_scaler(node: &mut Binder) -> Bound {
    let x = node.tensor(0, FLOAT)?;
    let scale = node.attr_or("scale", 1.0)?;
    let bias = node.attr::<Vec<f32>>("bias")?;
    let bias = node.literal(Tensor::new(node.dtype(0)?, &[bias.len() as i64, 1, 1], bias)?)?;
    node.computes(move |frame| {
        ensure!(frame[x].dims::<4>()?[1] == frame[bias].dim(0)?, "the bias is not one value per channel");
        frame[x].scale(scale)?.add(&frame[bias])
    })
}

fn crop(node: &mut Binder) -> Bound {
    let x = node.tensor(0, FLOAT)?;
    let border = node.attr::<Vec<i64>>("border")?;
    let size = node.attr_or("scale", Vec::<i64>::new())?;
    let [left, top, right, bottom] = border[..] else { bail!("border does not have four entries") };
    ensure!(border.iter().all(|width| (0..1 << 31).contains(width)), "border = {border:?} is out of range");
    node.views(x, move |frame| {
        let [_, _, height, width] = frame[x].dims()?;
        let [height, width] = size[..].try_into().unwrap_or([height - top - bottom, width - left - right]);
        frame[x].slice_axis(2, Span::new(top, height))?.slice_axis(3, Span::new(left, width))
    })
}
