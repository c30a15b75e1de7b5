//! Tensors made from a shape or from a few numbers.

use crate::mlx::fused;
use crate::ops::prelude::*;

pub const OPERATORS: &[Operator] = &[
    op("ConstantOfShape", 9.., constant_of_shape),
    op("Range", 11.., range)
        .limits("Floats are `start + i * delta`, without the drift of the CPU provider's running sum"),
    op("EyeLike", 9.., eye_like),
];

fn constant_of_shape(node: &mut Binder) -> Bound {
    let dims = node.ints(0)?;
    let value = node.attr_or("value", Tensor::scalar(DType::F32, 0))?;
    let value = node.literal(value.reshape(&[]).context("value must have one element")?)?;
    let lowering = node.views(value, move |frame| frame[value].broadcast_to(&frame[dims]))?;
    Ok(lowering.or_on_host(move |frame| frame.host(value).broadcast_to(&frame[dims]).ok()))
}

fn range(node: &mut Binder) -> Bound {
    let start = node.host_tensor(0, NUMERIC)?;
    let limit = node.host_tensor(1, NUMERIC)?;
    let delta = node.host_tensor(2, NUMERIC)?;
    let dtype = node.dtype(0)?;
    let stash = node.attr_or("stash_type", DType::F32)?;
    ensure!(stash == DType::F32 || !dtype.is_half(), "stash_type {stash} is not supported");
    let wide = if dtype.is_half() { stash } else { dtype };
    let steps = move |frame: &Frame| -> Result<(Number, Number, i64)> {
        let scalar = |operand: Operand<Tensor>| {
            frame[operand].numbers().exactly_one().ok().context("start, limit and delta must be scalars")
        };
        let start = scalar(start)?;
        let delta = scalar(delta)?;
        Ok((start, delta, range_length(start, scalar(limit)?, delta)?))
    };
    let lowering = node.computes(move |frame| {
        let (start, delta, count) = steps(frame)?;
        let indices = Array::iota(count, DType::I32)?;
        if (start, delta) == (0.into(), 1.into()) {
            return Ok(indices);
        }
        let start = Array::scalar(wide, start)?;
        let delta = Array::scalar(wide, delta)?;
        fused([&indices, &start, &delta], |x| x[0].cast(x[1].dtype())?.mul(&x[2])?.add(&x[1]))
    })?;
    Ok(lowering.or_on_host(move |frame| {
        let (start, delta, count) = steps(frame).ok().filter(|steps| steps.2 <= Tensor::SMALL as i64)?;
        let element = |index: i64| match (start, delta) {
            (Number::Int(start), Number::Int(delta)) => Number::Int(start + i128::from(index) * delta),
            _ if wide == DType::F32 => (start.to_f64() as f32 + index as f32 * delta.to_f64() as f32).into(),
            _ => (start.to_f64() + index as f64 * delta.to_f64()).into(),
        };
        Some(Tensor::vector(dtype, (0..count).map(element)))
    }))
}

fn range_length(start: Number, limit: Number, delta: Number) -> Result<i64> {
    ensure!(delta.to_f64() != 0.0, "delta is zero");
    let length = match (start, limit, delta) {
        (Number::Int(start), Number::Int(limit), Number::Int(delta)) => {
            ((limit - start + delta - delta.signum()) / delta) as f64
        }
        _ => ((limit.to_f64() - start.to_f64()) / delta.to_f64()).ceil(),
    };
    ensure!(length.is_finite(), "the length of the range is not finite");
    Ok(length.max(0.0) as i64)
}

fn eye_like(node: &mut Binder) -> Bound {
    let dims = node.shape(0)?;
    let diagonal = node.attr_or("k", 0i64)?;
    node.ignore_attr("dtype");
    let dtype = node.output_dtype(0)?;
    node.computes(move |frame| {
        let &[rows, columns] = &*frame[dims] else { bail!("the input {:?} is not a matrix", frame[dims]) };
        let zeros = Array::full(&[shape::element_count(&[rows, columns])? as i64], dtype, 0)?;
        let diagonal = diagonal.clamp(-rows, columns);
        let row = (-diagonal).max(0);
        let column = diagonal.max(0);
        let len = (rows - row).min(columns - column);
        if len == 0 {
            return zeros.reshape(&[rows, columns]);
        }
        let ones = Span { start: row * columns + column, len, step: columns + 1 };
        zeros.with_slice(&[ones], &Array::full(&[len], dtype, 1)?)?.reshape(&[rows, columns])
    })
}
