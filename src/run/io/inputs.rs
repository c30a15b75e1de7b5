//! Makes arrays of the caller's inputs, and keeps MLX from overwriting them.

use std::collections::HashMap;
use std::ptr;

use anyhow::Result;

use super::outputs::overlap;
use super::plan::IoPlan;
use crate::bind::Datum;
use crate::ir::{Shape, ValueId};
use crate::mlx::{Array, CallerMemory, Memory};
use crate::ort::{Context, Input};

/// Below this, copying an input is cheaper than wrapping it.
const LEAST_BORROWED_BYTES: usize = 64 << 10;

pub fn shapes(plan: &IoPlan, context: &Context) -> Result<Vec<Shape>> {
    (0..plan.inputs.len()).map(|index| Ok(context.input(index)?.shape)).collect()
}

/// The inputs that are held so that MLX cannot take their buffers, with the caller's memory for each.
#[derive(Default)]
pub struct Pins<'a>(HashMap<ValueId, (Array, Memory<'a>)>);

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
            let Input { dtype, shape, memory } = context.input(index)?;
            let array = if input.is_updated {
                caller.kv_cache(dtype, &shape, memory, &input.usage)?
            } else if memory.len() >= LEAST_BORROWED_BYTES {
                caller.borrow(dtype, &shape, memory)?
            } else {
                caller.copy(dtype, &shape, memory)?
            };
            if input.is_pinned {
                self.0.insert(input.value, (array.clone(), memory));
            }
            inputs.push(array.into());
        }
        Ok(inputs)
    }

    /// Lets MLX update an input in place, if the caller bound the result, and no other input, to its buffer.
    pub fn release_for_update(
        &mut self,
        input: ValueId,
        result_shape: &[i64],
        result_buffer: impl FnOnce() -> Result<Memory<'a>>,
    ) -> Result<()> {
        if let Some((array, memory)) = self.0.get(&input)
            && array.shape() == result_shape
            && ptr::eq(result_buffer()?, *memory)
            && self.0.values().filter(|(_, other)| overlap(memory, other)).count() == 1
        {
            self.0.remove(&input);
        }
        Ok(())
    }
}
