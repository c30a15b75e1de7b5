//! Matrix products.

use crate::ops::nn::named_activation::Activation;
use crate::ops::panels::Weights;
use crate::ops::prelude::*;

pub const OPERATORS: &[Operator] = &[
    op("MatMul", 1.., matmul),
    op("Gemm", 7.., |node| gemm(node, None)),
    op("FusedGemm", 1.., fused_gemm).domain("com.microsoft"),
    op("FusedMatMul", 1.., fused_matmul).domain("com.microsoft"),
];

fn matmul(node: &mut Binder) -> Bound {
    let a = node.tensor(0, NUMERIC)?;
    let b = Weights::matrix(node, 1, NUMERIC, false)?;
    node.computes(move |frame| frame[a].matmul(&b.get(frame)?))
}

fn fused_gemm(node: &mut Binder) -> Bound {
    let name: String = node.attr_or("activation", String::new())?;
    if name.is_empty() {
        return gemm(node, None);
    }
    ensure!(node.dtype(0)?.is_float(), "an activation needs floats");
    let alpha = node.optional_attr("activation_alpha")?;
    let beta = node.optional_attr("activation_beta")?;
    let gamma = node.optional_attr("activation_gamma")?;
    let parameters = [alpha, if name == "Selu" { gamma } else { beta }];
    gemm(node, Some(Activation::new(&name, |at| parameters[at])?))
}

fn gemm(node: &mut Binder, activation: Option<Activation>) -> Bound {
    let a = node.tensor(0, NUMERIC)?;
    let c = node.optional_tensor(2, NUMERIC)?;
    let alpha = node.attr_or("alpha", 1.0)?;
    let beta = node.attr_or("beta", 1.0)?;
    let flip_a = node.attr_or("transA", false)?;
    let flip_b = node.attr_or("transB", false)?;
    let b = Weights::matrix(node, 1, NUMERIC, flip_b)?;
    node.computes(move |frame| {
        let matrix = |x: &Array, flip| {
            x.dims::<2>().and_then(|_| if flip { x.matrix_transpose() } else { Ok(x.clone()) })
        };
        let a = matrix(&frame[a], flip_a)?;
        let b = matrix(&b.get(frame)?, flip_b)?;
        let dims = [a.dim(0)?, b.dim(1)?];
        let addend = if beta == 0.0 { None } else { frame.get(c) };
        let y = match addend {
            Some(c) if *shape::broadcast(&dims, c.shape())? != dims => {
                bail!("cannot add {c} to a product of {dims:?}")
            }
            Some(c) => a.matmul_add(&b, c, alpha, beta)?,
            None => a.matmul_scaled(&b, alpha)?,
        };
        match activation {
            Some(activation) => activation.apply(&y),
            None => Ok(y),
        }
    })
}

fn fused_matmul(node: &mut Binder) -> Bound {
    let a = node.tensor(0, FLOAT)?;
    let alpha = node.attr_or("alpha", 1.0)?;
    let flip_a = node.attr_or("transA", false)?;
    let flip_b = node.attr_or("transB", false)?;
    let b = Weights::matrix(node, 1, FLOAT, flip_b)?;
    let batch_a = node.attr_or("transBatchA", false)?;
    let batch_b = node.attr_or("transBatchB", false)?;
    node.computes(move |frame| {
        let a = &frame[a];
        let b = &b.get(frame)?;
        let batched = a.rank() > 2 && a.rank() == b.rank();
        ensure!(batched || !(batch_a || batch_b), "cannot transpose the batches of {a} and {b}");
        let arranged = |x: &Array, batch_first: bool, flip: bool| {
            let x = if batch_first { x.move_axis(0, -2)? } else { x.clone() };
            if flip && x.rank() > 1 { x.matrix_transpose() } else { Ok(x) }
        };
        arranged(a, batch_a, flip_a)?.matmul_scaled(&arranged(b, batch_b, flip_b)?, alpha)
    })
}
