//! Stores a run's results in the caller's buffers.

use std::cell::LazyCell;
use std::ptr;

use anyhow::{Result, ensure};
use itertools::Itertools;

use super::overlap::Buffers;
use crate::bind::Datum;
use crate::ir::{DType, Shape};
use crate::mlx::{Array, CallerMemory, Memory, Patch};

/// A smaller output is copied in less time than it takes to find out whether it need be.
const LEAST_AIMED_BYTES: usize = 64 << 10;

/// One output, on its way.
pub struct Delivery<'a> {
    contents: Contents,
    target: Memory<'a>,
}

enum Contents {
    Whole(Array, DType),
    /// It is a tensor on the host, with elements of whole bytes.
    Host(Datum),
    /// The target holds a cache of this shape, which lacks only these.
    Patches(Shape, Vec<Patch>),
}

/// What it takes to make the outputs row-major.
pub fn copied_bytes<'a>(outputs: impl Iterator<Item = &'a Datum>) -> u64 {
    let copied = outputs.filter_map(Datum::on_device).filter(|array| array.is_copied_if_delivered());
    copied.map(|array| array.nbytes() as u64).sum()
}

impl<'a> Delivery<'a> {
    pub fn new(result: &Datum, dtype: DType, target: impl FnOnce() -> Result<Memory<'a>>) -> Result<Self> {
        if result.on_host().is_some() && dtype.bits() >= 8 {
            return Ok(Self { contents: Contents::Host(result.clone()), target: target()? });
        }
        let result = result.array()?;
        // This refuses an absurd size before the host tries to allocate it.
        let whole = result.contiguous()?;
        let target = target()?;
        let contents = match result.patches_for(target)? {
            Some(patches) => Contents::Patches(result.shape().into(), patches),
            None => Contents::Whole(whole, dtype),
        };
        Ok(Self { contents, target })
    }

    /// Has large results computed in their targets, where those share no bytes with `inputs` or each other.
    pub fn aim(
        deliveries: &[Self],
        inputs: impl Iterator<Item = Memory<'a>>,
        caller: &CallerMemory<'a>,
    ) -> Result<()> {
        let buffers =
            LazyCell::new(|| Buffers::new(deliveries.iter().map(|delivery| delivery.target).chain(inputs)));
        for (index, Self { contents, target }) in deliveries.iter().enumerate() {
            if let Contents::Whole(array, dtype) = contents
                && target.len() >= LEAST_AIMED_BYTES
                && dtype.bits() >= 8
                && buffers.overlapping(target).all(|other| other == index)
            {
                caller.aim(array, target)?;
            }
        }
        Ok(())
    }

    /// What has to be evaluated first.
    pub fn arrays(&self) -> impl Iterator<Item = &Array> {
        let (whole, patches) = match &self.contents {
            Contents::Whole(array, _) => (Some(array), [].as_slice()),
            Contents::Host(_) => (None, [].as_slice()),
            Contents::Patches(_, patches) => (None, patches.as_slice()),
        };
        whole.into_iter().chain(patches.iter().map(|patch| &patch.rows))
    }

    pub fn complete(mut deliveries: Vec<Self>) -> Result<()> {
        // A result may be a view of an input whose buffer the caller also bound to an output.
        let targets = deliveries.iter().map(|delivery| delivery.target).collect_vec();
        let buffers = Buffers::new(targets.iter().copied());
        let rescue = |array: &mut Array, own: Option<usize>| {
            let Some(source) = array.memory()? else { return Ok(()) };
            let is_in_place = own.is_some_and(|own| ptr::eq(source, targets[own]));
            if !is_in_place && buffers.overlapping(source).any(|index| Some(index) != own) {
                *array = Array::from_tensor(&array.to_tensor()?)?;
            }
            anyhow::Ok(())
        };
        for (index, delivery) in deliveries.iter_mut().enumerate() {
            match &mut delivery.contents {
                Contents::Whole(array, _) => rescue(array, Some(index))?,
                Contents::Host(_) => {}
                Contents::Patches(_, patches) => {
                    patches.iter_mut().try_for_each(|patch| rescue(&mut patch.rows, None))?;
                }
            }
        }
        deliveries.iter().try_for_each(|Self { contents, target }| match contents {
            Contents::Whole(array, dtype) => array.copy_to(*dtype, target),
            Contents::Host(datum) => {
                let bytes = datum.tensor()?.bytes();
                ensure!(bytes.len() == target.len(), "the output buffer does not fit {:?}", datum.shape());
                target.iter().zip(bytes).for_each(|(cell, &byte)| cell.set(byte));
                Ok(())
            }
            Contents::Patches(dims, patches) => {
                patches.iter().try_for_each(|patch| patch.store(dims, target))
            }
        })
    }
}
