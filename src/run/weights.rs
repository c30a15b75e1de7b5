//! Loads each constant once, in the form in which it is used.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Result, bail};
use itertools::Itertools;

use crate::bind::{Datum, Preparation, Source};
use crate::ir::{Constant, DType, Tensor};
use crate::mlx::{self, Array, counters};

#[derive(PartialEq, Eq, Hash)]
enum Key {
    Constant(*const Constant),
    Packed(*const Constant),
    Prepared(Vec<Key>, String),
}

impl Key {
    fn of(source: &Source) -> Option<Self> {
        Some(match source {
            Source::Value(_) => return None,
            Source::Constant(constant) => Self::Constant(Arc::as_ptr(constant)),
            Source::Packed(constant) => Self::Packed(Arc::as_ptr(constant)),
            Source::Prepared { from, key, .. } => {
                Self::Prepared(from.iter().map(Self::of).collect::<Option<_>>()?, key.clone())
            }
        })
    }
}

/// Shared by all partitions and bodies that are compiled together.
#[derive(Default)]
pub struct Weights {
    /// Each entry holds its source, so that no other constant gets the address in its key.
    loaded: HashMap<Key, (Source, Datum)>,
}

impl Weights {
    /// `None` if the source is not constant.
    pub(super) fn get(&mut self, source: &Source) -> Result<Option<Datum>> {
        let Some(key) = Key::of(source) else { return Ok(None) };
        if let Some((_, datum)) = self.loaded.get(&key) {
            return Ok(Some(datum.clone()));
        }
        let mut datum = self.find_or_load(source)?;
        if let Some(array) = datum.on_device()
            && datum.on_host().is_none()
        {
            datum = array.resident()?.shared()?.into();
        }
        self.loaded.insert(key, (source.clone(), datum.clone()));
        Ok(Some(datum))
    }

    /// Keeps nothing, so a constant that is only ever prepared is freed as soon as that is done.
    fn find_or_load(&self, source: &Source) -> Result<Datum> {
        if let Some((_, datum)) = Key::of(source).and_then(|key| self.loaded.get(&key)) {
            return Ok(datum.clone());
        }
        Ok(match source {
            Source::Value(_) => bail!("the operand is not constant"),
            Source::Constant(constant) if constant.size() <= Tensor::SMALL => constant.load()?.into(),
            Source::Constant(constant) if constant.dtype.bits() < 8 => {
                Array::filled(constant.dtype, &constant.shape, |bytes| constant.read(bytes))?.into()
            }
            Source::Constant(constant) => stored_bytes(constant, constant.dtype, &constant.shape)?.into(),
            Source::Packed(constant) => {
                let size = constant.dtype.packed_size(constant.size()) as i64;
                stored_bytes(constant, DType::U8, &[size])?.into()
            }
            Source::Prepared { from, make, .. } => {
                let arrays: Vec<_> =
                    from.iter().map(|source| self.find_or_load(source)?.array().cloned()).try_collect()?;
                counters::uncounted(|| prepare(make, &arrays))?.into()
            }
        })
    }
}

/// An array of a constant's bytes. Those in memory are copied directly, which spares zeroing the array first.
fn stored_bytes(constant: &Constant, dtype: DType, dims: &[i64]) -> Result<Array> {
    let mut copy = None;
    constant.source.lend(&mut |bytes| {
        copy = Some(Array::from_bytes(dtype, dims, bytes)?);
        Ok(())
    })?;
    match copy {
        Some(array) => Ok(array),
        None => Array::filled(dtype, dims, |bytes| constant.source.read(bytes)),
    }
}

fn prepare(make: &Preparation, operands: &[Array]) -> Result<Array> {
    let (prepared, work) = mlx::recording(|| make(operands)?.contiguous());
    let prepared = prepared?;
    mlx::eval(&work.checks.iter().map(|check| &check.failed).chain([&prepared]).collect_vec())?;
    work.checks.iter().try_for_each(mlx::Check::verdict)?;
    Ok(prepared)
}
