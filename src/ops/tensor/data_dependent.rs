//! Selections whose size depends on the data, which the host must therefore read.

use std::cmp::Ordering;

use crate::ops::prelude::*;

pub const OPERATORS: &[Operator] = &[
    op("NonZero", 9.., non_zero).limits("Waits for the device"),
    op("Compress", 9.., compress).limits("Waits for the device if it computes the condition"),
    op("Unique", 11.., unique).limits("Waits for the device. All NaNs are one value, which sorts last"),
];

/// The row-major indices of the elements that are not zero.
fn set_elements(tensor: &Tensor) -> Vec<i64> {
    let found = match tensor.dtype().size() {
        1 => tensor.bytes().iter().positions(|&byte| byte != 0).collect_vec(),
        _ => tensor.numbers().positions(|number| number.to_f64() != 0.0).collect_vec(),
    };
    found.into_iter().map(|at| at as i64).collect()
}

fn non_zero(node: &mut Binder) -> Bound {
    let data = node.host_tensor(0, NATIVE)?;
    node.computes(move |frame| {
        // The CPU provider reads a scalar as a vector.
        let dims = if frame[data].shape().is_empty() { &[1] } else { frame[data].shape() };
        let found = set_elements(&frame[data]);
        let coordinates = (0..dims.len()).flat_map(|axis| {
            let stride = dims[axis + 1..].iter().fold(1i64, |stride, &dim| stride.wrapping_mul(dim));
            found.iter().map(move |at| at / stride % dims[axis])
        });
        Tensor::new(DType::I64, &[dims.len() as i64, found.len() as i64], coordinates)
    })
}

/// The array and the index of its axis, or the array flattened if there is none.
fn along(x: &Array, axis: Option<i64>) -> Result<(Array, usize)> {
    Ok(match axis {
        Some(axis) => (x.clone(), x.axis(axis)?),
        None => (x.reshape(&[x.size() as i64])?, 0),
    })
}

fn compress(node: &mut Binder) -> Bound {
    let data = node.tensor(0, ANY)?;
    let condition = node.host_tensor(1, BOOL)?;
    let axis = node.optional_attr("axis")?;
    node.views(data, move |frame| {
        let (x, axis) = along(&frame[data], axis)?;
        let kept = set_elements(&frame[condition]);
        // Like the CPU provider, pass over what a longer condition says past the end.
        let count = kept.partition_point(|&at| at < x.shape()[axis]);
        x.pick(axis, count as i64, |at| kept[at as usize])
    })
}

fn compare(a: Number, b: Number) -> Ordering {
    a.partial_cmp(&b).unwrap_or_else(|| a.to_f64().is_nan().cmp(&b.to_f64().is_nan()))
}

fn unique(node: &mut Binder) -> Bound {
    let data = node.tensor(0, NATIVE)?;
    let values = node.host_tensor(0, NATIVE)?;
    let axis = node.optional_attr("axis")?;
    let sorted = node.attr_or("sorted", true)?;
    node.output_count();
    node.computes(move |frame| {
        let (x, axis) = along(&frame[data], axis)?;
        let values = frame[values].numbers().collect_vec();
        let len = x.shape()[axis] as usize;
        let row = shape::element_count(&x.shape()[axis + 1..])?;
        ensure!(len <= values.len().max(1 << 24), "the empty tensor {x} has too many slices");
        let slice = |at: usize| values.chunks(row.max(1)).skip(at).step_by(len).flatten();
        let order = |&a: &usize, &b: &usize| {
            if values.len() == len {
                return compare(values[a], values[b]);
            }
            let mut pairs = slice(a).zip(slice(b)).map(|(&a, &b)| compare(a, b));
            pairs.find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
        };
        let ascending = (0..len).sorted_by(order).collect_vec();
        let mut groups = ascending.chunk_by(|a, b| order(a, b).is_eq()).collect_vec();
        if !sorted {
            groups.sort_by_key(|group| group[0]);
        }
        let mut inverse = vec![0; len];
        for (number, group) in (0i64..).zip(&groups) {
            group.iter().for_each(|&at| inverse[at] = number);
        }
        let of_groups =
            |f: fn(&[usize]) -> usize| Tensor::vector(DType::I64, groups.iter().map(|group| f(group) as i64));
        Ok(vec![
            Datum::from(x.pick(axis, groups.len() as i64, |at| groups[at as usize][0] as i64)?),
            of_groups(|group| group[0]).into(),
            Tensor::vector(DType::I64, inverse).into(),
            of_groups(<[usize]>::len).into(),
        ])
    })
}
