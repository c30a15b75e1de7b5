//! Makes arrays of the caller's inputs, and keeps MLX from overwriting them.

use std::ptr;

use anyhow::Result;
use itertools::Itertools;

use super::overlap::Buffers;
use super::plan::{InputKind, IoPlan};
use crate::bind::Datum;
use crate::ir::Shape;
use crate::mlx::{Array, CallerMemory, Memory};
use crate::ort::{Contained, Context, Input};

/// Below this, copying an input is cheaper than wrapping it.
const LEAST_BORROWED_BYTES: usize = 64 << 10;

pub fn shapes(plan: &IoPlan, context: &Context) -> Result<Vec<Shape>> {
    let tensors = plan.inputs.iter().positions(|input| input.kind == InputKind::Tensor);
    tensors.map(|index| Ok(context.input(index)?.shape)).collect()
}

/// An input that is not a tensor which the device can hold.
fn left_on_host(kind: InputKind, context: &Context, index: usize) -> Result<Datum> {
    Ok(match kind {
        InputKind::Tensor => context.input(index)?.to_tensor()?.into(),
        InputKind::Weight => Datum::absent(),
        InputKind::Container => match context.container(index)? {
            Contained::Absent => Datum::absent(),
            Contained::Tensor(tensor) => tensor.into(),
            Contained::Sequence(elements) => Datum::sequence(elements.into_iter().map(Datum::from).collect()),
        },
    })
}

/// The inputs that are held so that MLX cannot take their buffers.
#[derive(Default)]
pub struct Pins<'a> {
    /// For each input, its array if it is held, and the caller's memory.
    inputs: Vec<(Option<Array>, Memory<'a>)>,
    buffers: Buffers,
}

impl<'a> Pins<'a> {
    /// Returns the inputs as arrays, on the caller's own memory where that pays, and pins them.
    pub fn bind(
        &mut self,
        plan: &IoPlan,
        context: &'a Context,
        caller: &CallerMemory<'a>,
    ) -> Result<Vec<Datum>> {
        let mut inputs = Vec::with_capacity(plan.inputs.len());
        for (index, input) in plan.inputs.iter().enumerate() {
            let tensor = if input.kind == InputKind::Tensor { Some(context.input(index)?) } else { None };
            let Some(Input { dtype, shape, memory }) = tensor.filter(|tensor| Array::can_hold(tensor.dtype))
            else {
                self.inputs.push((None, &[]));
                inputs.push(left_on_host(input.kind, context, index)?);
                continue;
            };
            let array = if input.is_updated {
                caller.kv_cache(dtype, &shape, memory, &input.usage)?
            } else if memory.len() >= LEAST_BORROWED_BYTES {
                caller.borrow(dtype, &shape, memory)?
            } else {
                caller.copy(dtype, &shape, memory)?
            };
            self.inputs.push((input.is_pinned.then(|| array.clone()), memory));
            inputs.push(array.into());
        }
        if !plan.updates.is_empty() {
            self.buffers = Buffers::new(self.memories());
        }
        Ok(inputs)
    }

    pub fn memories(&self) -> impl Iterator<Item = Memory<'a>> {
        self.inputs.iter().map(|&(_, memory)| memory)
    }

    /// Lets MLX update an input in place, if the caller bound the result, and no other input, to its buffer.
    pub fn release_for_update(
        &mut self,
        input: usize,
        result_shape: &[i64],
        result_buffer: impl FnOnce() -> Result<Memory<'a>>,
    ) -> Result<()> {
        let (pin, memory) = &mut self.inputs[input];
        if pin.as_ref().is_some_and(|array| array.shape() == result_shape)
            && ptr::eq(result_buffer()?, *memory)
            && self.buffers.overlapping(memory).all(|other| other == input)
        {
            *pin = None;
        }
        Ok(())
    }
}
