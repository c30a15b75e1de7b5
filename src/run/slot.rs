//! A value's state during a run.

use crate::bind::Datum;
use crate::ir::{DType, Shape, shape};
use crate::mlx::Array;

#[derive(Clone, Default)]
pub enum Slot {
    #[default]
    Empty,
    Live(Datum),
    Released(Shape),
}

impl Slot {
    pub fn datum(&self) -> Option<&Datum> {
        if let Self::Live(datum) = self { Some(datum) } else { None }
    }

    pub fn array(&self) -> Option<&Array> {
        self.datum()?.on_device()
    }

    pub fn shape(&self) -> Option<&[i64]> {
        if let Self::Released(shape) = self { Some(shape) } else { self.datum().map(Datum::shape) }
    }

    /// The size that the value has or had, unless it is on the host alone.
    pub fn device_bytes(&self, dtype: DType) -> u64 {
        if self.datum().is_some() && self.array().is_none() {
            return 0;
        }
        let Some(dims) = self.shape() else { return 0 };
        shape::element_count(dims).map_or(0, |count| (count * dtype.size()) as u64)
    }

    pub fn release(&mut self) {
        if let Self::Live(datum) = self {
            *self = Self::Released(datum.shape().into());
        }
    }
}
