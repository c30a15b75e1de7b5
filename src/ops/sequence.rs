//! Sequences and optionals. The host keeps their lists, and their elements stay where they are.

use crate::ops::control_flow::single;
use crate::ops::prelude::*;

const STAYS_INSIDE: &str = "Its result must not leave the partition";

pub const OPERATORS: &[Operator] = &[
    op("SequenceEmpty", 11.., |node| {
        node.ignore_attr("dtype");
        node.computes(|_| Ok(Datum::sequence(Vec::new())))
    })
    .limits(STAYS_INSIDE),
    op("SequenceConstruct", 11.., construct).limits(STAYS_INSIDE),
    op("SequenceInsert", 11.., insert).limits(STAYS_INSIDE),
    op("SequenceErase", 11.., erase).limits(STAYS_INSIDE),
    op("SequenceAt", 11.., element_at),
    op("SequenceLength", 11.., |node| about(node, |dims| Tensor::scalar(DType::I64, dims[0]))),
    op("SplitToSequence", 11.., split).limits(STAYS_INSIDE),
    op("ConcatFromSequence", 11.., concat),
    op("SequenceMap", 17.., map).limits(STAYS_INSIDE),
    op("Optional", 15.., optional).limits(STAYS_INSIDE),
    op("OptionalGetElement", 15.., |node| {
        let optional = node.datum(0)?;
        node.views(optional, move |frame| {
            ensure!(frame[optional].shape() != Datum::ABSENT_SHAPE, "the optional has no element");
            Ok(frame[optional].clone())
        })
    }),
    op("OptionalHasElement", 15.., |node| {
        if !node.has(0) {
            return node.computes(|_| Ok(Tensor::scalar(DType::Bool, false)));
        }
        about(node, |dims| Tensor::scalar(DType::Bool, dims != Datum::ABSENT_SHAPE))
    }),
];

/// An operator whose result follows from its input's [`Datum::shape`].
fn about(node: &mut Binder, answer: fn(&[i64]) -> Tensor) -> Bound {
    let dims = node.outline(0)?;
    Ok(node
        .computes(move |frame| Ok(answer(&frame[dims])))?
        .or_on_host(move |frame| Some(answer(&frame[dims]))))
}

/// The index for a position among `places`, in a sequence of `length`. The default is the last place.
fn index(position: Option<&Vec<i64>>, length: usize, places: usize) -> Result<usize> {
    let length = length as i64;
    let last = places as i64 - 1;
    ensure!(places > 0, "the sequence is empty");
    let Some(position) = position else { return Ok(last as usize) };
    let position = single(position, "position")?;
    ensure!((-length..=last).contains(&position), "position {position} is outside [{}, {last}]", -length);
    Ok(if position < 0 { position + length } else { position } as usize)
}

fn construct(node: &mut Binder) -> Bound {
    let elements: Vec<_> = (0..node.input_count()).map(|index| node.datum(index)).try_collect()?;
    let build =
        move |frame: &Frame| Ok(Datum::sequence(elements.iter().map(|&one| frame[one].clone()).collect()));
    Ok(node.computes(build)?.holding_operands())
}

fn insert(node: &mut Binder) -> Bound {
    let sequence = node.datum(0)?;
    let element = node.datum(1)?;
    let position = node.optional_ints(2)?;
    let lowering = node.computes(move |frame| {
        let mut elements = frame[sequence].elements()?.to_vec();
        elements
            .insert(index(frame.get(position), elements.len(), elements.len() + 1)?, frame[element].clone());
        Ok(Datum::sequence(elements))
    })?;
    Ok(lowering.holding_operands())
}

fn erase(node: &mut Binder) -> Bound {
    let sequence = node.datum(0)?;
    let position = node.optional_ints(1)?;
    node.views(sequence, move |frame| {
        let mut elements = frame[sequence].elements()?.to_vec();
        elements.remove(index(frame.get(position), elements.len(), elements.len())?);
        Ok(Datum::sequence(elements))
    })
}

fn element_at(node: &mut Binder) -> Bound {
    let sequence = node.datum(0)?;
    let position = node.ints(1)?;
    node.views(sequence, move |frame| {
        let elements = frame[sequence].elements()?;
        Ok(elements[index(Some(&frame[position]), elements.len(), elements.len())?].clone())
    })
}

/// The length of each part of an axis of `dim`. A scalar gives the length of all, and the last may be shorter.
fn part_lengths(given: Option<&Tensor>, dim: i64) -> Result<Vec<i64>> {
    if let Some(listed) = given.filter(|given| !given.shape().is_empty()) {
        let lengths = listed.ints();
        let fits =
            lengths.iter().all(|length| (0..=dim).contains(length)) && lengths.iter().sum::<i64>() == dim;
        ensure!(fits, "cannot split an axis of {dim} into parts of {lengths:?}");
        return Ok(lengths);
    }
    let length = given.map_or(1, |given| given.ints()[0]);
    ensure!(length > 0, "cannot split an axis into parts of {length}");
    Ok((0..dim).step_by(length as usize).map(|start| length.min(dim - start)).collect())
}

fn split(node: &mut Binder) -> Bound {
    let x = node.tensor(0, ANY)?;
    let lengths = node.optional(1, |node, index| node.host_tensor(index, INDEX))?;
    let axis = node.attr_or("axis", 0)?;
    let keeps_axis = node.attr_or("keepdims", true)? || lengths.is_some();
    node.views(x, move |frame| {
        let x = &frame[x];
        let mut dropped = Shape::from_slice(x.shape());
        let dim = dropped.remove(x.axis(axis)?);
        let mut parts = Vec::new();
        let mut start = 0;
        for length in part_lengths(frame.get(lengths), dim)? {
            let part = x.slice_axis(axis, Span::new(start, length))?;
            parts.push(if keeps_axis { part } else { part.reshape(&dropped)? }.into());
            start += length;
        }
        Ok(Datum::sequence(parts))
    })
}

fn concat(node: &mut Binder) -> Bound {
    let sequence = node.datum(0)?;
    let axis = node.attr("axis")?;
    let stacks = node.attr_or("new_axis", false)?;
    node.computes(move |frame| {
        let mut parts = Vec::new();
        for element in frame[sequence].elements()? {
            parts.push(if stacks { element.array()?.unsqueeze(axis)? } else { element.array()?.clone() });
        }
        Array::concat(&parts.iter().collect_vec(), axis)
    })
}

fn map(node: &mut Binder) -> Bound {
    let inputs: Vec<_> = (0..node.input_count()).map(|index| node.datum(index)).try_collect()?;
    let (body, graph) = node.body("body")?;
    let count = node.output_count();
    ensure!(graph.outputs.len() == count, "the body has another number of outputs");
    node.computes(move |frame| {
        let length = frame[inputs[0]].elements()?.len();
        let sequences = inputs.iter().filter_map(|&input| frame[input].elements().ok());
        ensure!(sequences.map(<[_]>::len).all_equal(), "the sequences differ in length");
        let mut outputs = vec![Vec::new(); count];
        for at in 0..length {
            let pick = |&input: &Operand<Datum>| {
                frame[input].elements().map_or(&frame[input], |all| &all[at]).clone()
            };
            for (elements, result) in
                outputs.iter_mut().zip(frame.run(&body, inputs.iter().map(pick).collect())?)
            {
                result.on_device().into_iter().for_each(|array| frame.bodies.keep(array));
                elements.push(result);
            }
        }
        Ok(outputs.into_iter().map(Datum::sequence).collect_vec())
    })
}

fn optional(node: &mut Binder) -> Bound {
    node.ignore_attr("type");
    if !node.has(0) {
        return node.computes(|_| Ok(Datum::absent()));
    }
    pass_on(node)
}

/// Gives input 0 as it is. An optional that has an element is that element.
pub fn pass_on(node: &mut Binder) -> Bound {
    let value = node.datum(0)?;
    node.views(value, move |frame| Ok(frame[value].clone()))
}
