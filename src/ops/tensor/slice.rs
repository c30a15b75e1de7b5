//! Cutting tensors apart and joining them.

use smallvec::SmallVec;

use crate::ops::prelude::*;

pub const OPERATORS: &[Operator] =
    &[op("Slice", 1.., slice), op("Split", 2.., split), op("Concat", 4.., concat)];

/// ONNX's rules: negative bounds count from the end, and both are clamped. `step` is not zero.
pub fn span(dim: i64, start: i64, end: i64, step: i64) -> Span {
    let from_end = |bound: i64| if bound < 0 { bound + dim } else { bound };
    let (start, end) = match step {
        _ if dim == 0 => (0, 0),
        1.. => (from_end(start).clamp(0, dim), from_end(end).clamp(0, dim)),
        // The CPU provider reads the largest integers as "to the end" in either direction.
        _ if end == i64::MAX || end == i64::from(i32::MAX) => (from_end(start).clamp(0, dim - 1), -1),
        _ => (from_end(start).clamp(0, dim - 1), from_end(end).clamp(-1, dim - 1)),
    };
    let distance = ((end - start) * step.signum()).max(0);
    Span { start, len: distance.unsigned_abs().div_ceil(step.unsigned_abs()) as i64, step }
}

pub fn slice(node: &mut Binder) -> Bound {
    let data = node.tensor(0, ANY)?;
    let starts = node.ints_or_attr(1, "starts")?.context("it has no starts")?;
    let ends = node.ints_or_attr(2, "ends")?.context("it has no ends")?;
    let axes = node.ints_or_attr(3, "axes")?;
    let steps = node.optional_ints(4)?;
    let spans = move |frame: &Frame, dims: &[i64]| -> Result<SmallVec<[Span; 6]>> {
        let starts = &frame[starts];
        let ends = &frame[ends];
        let axes = frame
            .get(axes)
            .filter(|axes| !axes.is_empty())
            .cloned()
            .unwrap_or_else(|| (0..starts.len() as i64).collect());
        let steps = frame
            .get(steps)
            .filter(|steps| !steps.is_empty())
            .cloned()
            .unwrap_or_else(|| vec![1; starts.len()]);
        ensure!(
            [ends.len(), axes.len(), steps.len()] == [starts.len(); 3],
            "starts, ends, axes and steps differ in length"
        );
        ensure!(!steps.contains(&0), "a step is zero");
        let mut spans = Span::whole(dims);
        for (index, axis) in shape::axes(&axes, dims.len())?.into_iter().enumerate() {
            spans[axis] = span(dims[axis], starts[index], ends[index], steps[index]);
        }
        Ok(spans)
    };
    let lowering = node.views(data, move |frame| frame[data].slice(&spans(frame, frame[data].shape())?))?;
    Ok(lowering
        .or_on_host(move |frame| frame.host(data).slice(&spans(frame, frame.host(data).shape()).ok()?).ok()))
}

fn split(node: &mut Binder) -> Bound {
    let data = node.tensor(0, ANY)?;
    let sizes = node.ints_or_attr(1, "split")?;
    let axis = node.attr_or("axis", 0)?;
    let count = node.output_count() as i64;
    let uneven = node.optional_attr::<i64>("num_outputs")?;
    ensure!(
        count > 0 && uneven.is_none_or(|parts| parts == count),
        "num_outputs is not the number of outputs"
    );
    node.views(data, move |frame| {
        let dim = frame[data].dim(axis)?;
        let sizes = frame.get(sizes).filter(|sizes| !sizes.is_empty()).cloned().unwrap_or_else(|| {
            let size = if uneven.is_some() { (dim + count - 1) / count } else { dim / count };
            (0..count).map(|part| size.min(dim - part * size).max(0)).collect()
        });
        let valid = sizes.len() as i64 == count && sizes.iter().all(|size| (0..=dim).contains(size));
        ensure!(
            valid && sizes.iter().sum::<i64>() == dim,
            "cannot split an axis of {dim} into {count} parts of {sizes:?}"
        );
        let spans = sizes
            .iter()
            .scan(0, |start, &size| Some(Span::new(std::mem::replace(start, *start + size), size)));
        spans.map(|span| frame[data].slice_axis(axis, span)).collect::<Result<Vec<_>>>()
    })
}

fn concat(node: &mut Binder) -> Bound {
    let parts = node.tensors(ANY)?;
    let axis = node.attr("axis")?;
    let host_parts = parts.clone();
    let lowering = node.computes(move |frame| {
        let all = parts.iter().map(|&part| &frame[part]).collect_vec();
        // Like the CPU provider, pass over empty parts whose other dimensions disagree.
        let filled = all.iter().copied().filter(|part| part.size() > 0).collect_vec();
        Array::concat(if filled.is_empty() { &all } else { &filled }, axis)
    })?;
    Ok(lowering.or_on_host(move |frame| {
        Tensor::concat(&host_parts.iter().map(|&part| frame.host(part)).collect_vec(), axis).ok()
    }))
}
