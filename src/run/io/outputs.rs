//! Stores a run's results in the caller's buffers.

use std::ptr;

use anyhow::Result;
use itertools::{Either, Itertools};

use crate::ir::{DType, Shape};
use crate::mlx::{Array, Memory, Patch};

/// One output, on its way.
pub struct Delivery<'a> {
    contents: Contents,
    target: Memory<'a>,
}

enum Contents {
    Whole(Array, DType),
    /// The target holds a cache of this shape, which lacks only these.
    Patches(Shape, Vec<Patch>),
}

pub fn overlap(a: Memory, b: Memory) -> bool {
    let a = a.as_ptr_range();
    let b = b.as_ptr_range();
    a.start < b.end && b.start < a.end
}

impl<'a> Delivery<'a> {
    pub fn new(result: &Array, dtype: DType, target: impl FnOnce() -> Result<Memory<'a>>) -> Result<Self> {
        // This refuses an absurd size before the host tries to allocate it.
        let whole = result.contiguous()?;
        let target = target()?;
        let contents = match result.patches_for(target)? {
            Some(patches) => Contents::Patches(result.shape().into(), patches),
            None => Contents::Whole(whole, dtype),
        };
        Ok(Self { contents, target })
    }

    /// What has to be evaluated first.
    pub fn arrays(&self) -> impl Iterator<Item = &Array> {
        match &self.contents {
            Contents::Whole(array, _) => Either::Left([array].into_iter()),
            Contents::Patches(_, patches) => Either::Right(patches.iter().map(|patch| &patch.rows)),
        }
    }

    pub fn complete(mut deliveries: Vec<Self>) -> Result<()> {
        // A result may be a view of an input whose buffer the caller also bound to an output.
        let targets = deliveries.iter().map(|delivery| delivery.target).collect_vec();
        let rescue = |array: &mut Array, own: Option<usize>| {
            let Some(source) = array.memory()? else { return Ok(()) };
            let is_in_place = own.is_some_and(|own| ptr::eq(source, targets[own]));
            let is_threatened =
                |(index, target): (usize, &Memory)| Some(index) != own && overlap(source, target);
            if !is_in_place && targets.iter().enumerate().any(is_threatened) {
                *array = Array::from_tensor(&array.to_tensor()?)?;
            }
            anyhow::Ok(())
        };
        for (index, delivery) in deliveries.iter_mut().enumerate() {
            match &mut delivery.contents {
                Contents::Whole(array, _) => rescue(array, Some(index))?,
                Contents::Patches(_, patches) => {
                    patches.iter_mut().try_for_each(|patch| rescue(&mut patch.rows, None))?;
                }
            }
        }
        deliveries.iter().try_for_each(|Self { contents, target }| match contents {
            Contents::Whole(array, dtype) => array.copy_to(*dtype, target),
            Contents::Patches(dims, patches) => {
                patches.iter().try_for_each(|patch| patch.store(dims, target))
            }
        })
    }
}
