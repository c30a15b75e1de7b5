//! A run's inputs that are sequences or optionals.

use std::ptr::{null, null_mut};

use anyhow::Result;
use ort_sys::{OrtAllocator, OrtValue};

use super::api::api;
use super::context::{Context, copy_of};
use crate::ir::Tensor;

pub enum Contained {
    Absent,
    Tensor(Tensor),
    Sequence(Vec<Tensor>),
}

impl Context {
    /// A copy of the input, since the host lends out no element of a sequence.
    pub fn container(&self, index: usize) -> Result<Contained> {
        let value = get!(KernelContext_GetInput(self.0, index) -> null::<OrtValue>())?;
        if value.is_null() || get!(HasValue(value) -> 0i32)? == 0 {
            return Ok(Contained::Absent);
        }
        if get!(IsTensor(value) -> 0i32)? != 0 {
            // SAFETY: inputs live as long as the context.
            return unsafe { copy_of(value) }.map(Contained::Tensor);
        }
        let allocator = get!(GetAllocatorWithDefaultOptions() -> null_mut::<OrtAllocator>())?;
        let mut elements = Vec::new();
        for at in 0..i32::try_from(get!(GetValueCount(value) -> 0usize)?)? {
            let element = get!(GetValue(value, at, allocator) -> null_mut::<OrtValue>())?;
            // SAFETY: the element is ours, and is released only after its bytes are copied.
            let copy = unsafe {
                let copy = copy_of(element);
                (api().ReleaseValue)(element);
                copy
            };
            elements.push(copy?);
        }
        Ok(Contained::Sequence(elements))
    }
}
