//! Matrix products.

use crate::ops::prelude::*;

pub const OPERATORS: &[Operator] = &[
    op("MatMul", 1.., matmul),
    op("Gemm", 7.., gemm),
    op("FusedMatMul", 1.., fused_matmul).domain("com.microsoft"),
];

fn matmul(node: &mut Binder) -> Bound {
    let a = node.tensor(0, NUMERIC)?;
    let b = node.tensor(1, NUMERIC)?;
    node.computes(move |frame| frame[a].matmul(&frame[b]))
}

fn gemm(node: &mut Binder) -> Bound {
    let a = node.tensor(0, NUMERIC)?;
    let b = node.tensor(1, NUMERIC)?;
    let c = node.optional_tensor(2, NUMERIC)?;
    let alpha = node.attr_or("alpha", 1.0)?;
    let beta = node.attr_or("beta", 1.0)?;
    let flip_a = node.attr_or("transA", false)?;
    let flip_b = node.attr_or("transB", false)?;
    node.computes(move |frame| {
        let matrix = |x: &Array, flip| {
            x.dims::<2>().and_then(|_| if flip { x.matrix_transpose() } else { Ok(x.clone()) })
        };
        let a = matrix(&frame[a], flip_a)?;
        let b = matrix(&frame[b], flip_b)?;
        let dims = [a.dim(0)?, b.dim(1)?];
        let addend = if beta == 0.0 { None } else { frame.get(c) };
        match addend {
            Some(c) if *shape::broadcast(&dims, c.shape())? != dims => {
                bail!("cannot add {c} to a product of {dims:?}")
            }
            Some(c) => a.matmul_add(&b, c, alpha, beta),
            None => a.matmul_scaled(&b, alpha),
        }
    })
}

fn fused_matmul(node: &mut Binder) -> Bound {
    let a = node.tensor(0, FLOAT)?;
    let b = node.tensor(1, FLOAT)?;
    let alpha = node.attr_or("alpha", 1.0)?;
    let flip_a = node.attr_or("transA", false)?;
    let flip_b = node.attr_or("transB", false)?;
    let batch_a = node.attr_or("transBatchA", false)?;
    let batch_b = node.attr_or("transBatchB", false)?;
    node.computes(move |frame| {
        let a = &frame[a];
        let b = &frame[b];
        let batched = a.rank() > 2 && a.rank() == b.rank();
        ensure!(batched || !(batch_a || batch_b), "cannot transpose the batches of {a} and {b}");
        let arranged = |x: &Array, batch_first: bool, flip: bool| {
            let x = if batch_first { x.move_axis(0, -2)? } else { x.clone() };
            if flip && x.rank() > 1 { x.matrix_transpose() } else { Ok(x) }
        };
        arranged(a, batch_a, flip_a)?.matmul_scaled(&arranged(b, batch_b, flip_b)?, alpha)
    })
}
