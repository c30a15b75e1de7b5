//! Operators that read or rearrange a shape, and compute no elements.

use crate::ops::prelude::*;
use crate::ops::sequence::pass_on;

pub const OPERATORS: &[Operator] = &[
    op("Shape", 1.., shape_of),
    op("Size", 1.., size_of),
    op("Identity", 1.., identity),
    op("Reshape", 5.., reshape),
    op("Flatten", 1.., flatten),
    op("Squeeze", 1.., squeeze),
    op("Unsqueeze", 1.., unsqueeze),
    op("Transpose", 1.., transpose),
    op("Expand", 8.., expand),
];

fn identity(node: &mut Binder) -> Bound {
    if node.dtype(0).is_ok() { reshapes(node, |_, dims| Ok(dims.into())) } else { pass_on(node) }
}

fn shape_of(node: &mut Binder) -> Bound {
    let dims = node.shape(0)?;
    let start = node.attr_or("start", 0)?;
    let end = node.attr_or("end", i64::MAX)?;
    known_on_host(node, move |frame| {
        let dims = &frame[dims];
        let span = super::slice::span(dims.len() as i64, start, end, 1);
        Tensor::vector(DType::I64, dims.iter().copied().skip(span.start as usize).take(span.len as usize))
    })
}

fn size_of(node: &mut Binder) -> Bound {
    let dims = node.shape(0)?;
    known_on_host(node, move |frame| {
        Tensor::scalar(DType::I64, frame[dims].iter().fold(1i64, |size, &dim| size.wrapping_mul(dim)))
    })
}

fn known_on_host(node: &mut Binder, f: impl Fn(&Frame) -> Tensor + Copy + 'static) -> Bound {
    Ok(node.computes(move |frame| Ok(f(frame)))?.or_on_host(move |frame| Some(f(frame))))
}

/// Gives input 0 the shape that `target` makes of its own.
fn reshapes(node: &mut Binder, target: impl Fn(&Frame, &[i64]) -> Result<Shape> + Copy + 'static) -> Bound {
    let data = node.tensor(0, ANY)?;
    let lowering =
        node.views(data, move |frame| frame[data].reshape(&target(frame, frame[data].shape())?))?;
    Ok(lowering.or_on_host(move |frame| {
        frame.host(data).reshape(&target(frame, frame.host(data).shape()).ok()?).ok()
    }))
}

/// The target with each zero replaced by that axis's size in `dims`.
pub fn copy_zeros(target: &[i64], dims: &[i64]) -> Result<Shape> {
    let resolve = |(axis, &dim): (usize, &i64)| match dim {
        0 => dims.get(axis).copied().with_context(|| format!("{dims:?} has no axis {axis} to copy")),
        _ => Ok(dim),
    };
    target.iter().enumerate().map(resolve).collect()
}

fn reshape(node: &mut Binder) -> Bound {
    let target = node.ints(1)?;
    let zero_is_literal = node.attr_or("allowzero", false)?;
    reshapes(node, move |frame, dims| {
        if zero_is_literal { Ok(frame[target].as_slice().into()) } else { copy_zeros(&frame[target], dims) }
    })
}

fn flatten(node: &mut Binder) -> Bound {
    let axis = node.attr_or("axis", 1)?;
    reshapes(node, move |_, dims| {
        let (outer, inner) = dims.split_at(if axis == dims.len() as i64 {
            dims.len()
        } else {
            shape::axis(axis, dims.len())?
        });
        [outer, inner].into_iter().map(|part| Ok(shape::element_count(part)? as i64)).collect()
    })
}

fn squeeze(node: &mut Binder) -> Bound {
    let axes = node.ints_or_attr(1, "axes")?;
    reshapes(node, move |frame, dims| {
        let Some(axes) = frame.get(axes).filter(|axes| !axes.is_empty()) else {
            return Ok(dims.iter().copied().filter(|&dim| dim != 1).collect());
        };
        let dropped: Vec<_> = axes.iter().map(|&axis| shape::axis(axis, dims.len())).try_collect()?;
        ensure!(
            dropped.iter().all(|&axis| dims[axis] == 1),
            "axes {axes:?} of {dims:?} are not all of size 1"
        );
        Ok((0..dims.len()).filter(|axis| !dropped.contains(axis)).map(|axis| dims[axis]).collect())
    })
}

fn unsqueeze(node: &mut Binder) -> Bound {
    let axes = node.ints_or_attr(1, "axes")?.context("it has no axes")?;
    reshapes(node, move |frame, dims| {
        let mut grown = Shape::from_slice(dims);
        shape::axes(&frame[axes], dims.len() + frame[axes].len())?
            .into_iter()
            .sorted()
            .for_each(|axis| grown.insert(axis, 1));
        Ok(grown)
    })
}

fn transpose(node: &mut Binder) -> Bound {
    let data = node.tensor(0, ANY)?;
    let given = node.optional_attr::<Vec<i64>>("perm")?;
    let order = move |rank: usize| given.clone().unwrap_or_else(|| (0..rank as i64).rev().collect());
    let host_order = order.clone();
    let lowering = node.views(data, move |frame| frame[data].transpose(&order(frame[data].rank())))?;
    Ok(lowering.or_on_host(move |frame| {
        frame.host(data).transpose(&host_order(frame.host(data).shape().len())).ok()
    }))
}

fn expand(node: &mut Binder) -> Bound {
    let data = node.tensor(0, ANY)?;
    let target = node.ints(1)?;
    let lowering = node.views(data, move |frame| {
        frame[data].broadcast_to(&shape::broadcast(frame[data].shape(), &frame[target])?)
    })?;
    Ok(lowering.or_on_host(move |frame| {
        let data = frame.host(data);
        data.broadcast_to(&shape::broadcast(data.shape(), &frame[target]).ok()?).ok()
    }))
}
