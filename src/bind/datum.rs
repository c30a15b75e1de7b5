//! A value during a run.

use std::cell::OnceCell;
use std::rc::Rc;

use anyhow::{Context, Result, bail};

use crate::ir::{DType, Tensor};
use crate::mlx::Array;

#[derive(Clone)]
pub struct Datum(Rc<Contents>);

enum Contents {
    /// It is on the device, on the host, or both, and moves when it is first asked for.
    Tensor(OnceCell<Array>, OnceCell<Tensor>),
    /// The elements, and their number.
    Sequence(Vec<Datum>, [i64; 1]),
    /// An optional without an element. One that has an element is that element.
    Absent,
}

impl From<Array> for Datum {
    fn from(array: Array) -> Self {
        Self(Rc::new(Contents::Tensor(array.into(), OnceCell::new())))
    }
}

impl From<Tensor> for Datum {
    fn from(tensor: Tensor) -> Self {
        Self(Rc::new(Contents::Tensor(OnceCell::new(), tensor.into())))
    }
}

impl Datum {
    /// No tensor or sequence has this shape.
    pub const ABSENT_SHAPE: &[i64] = &[-1];

    pub fn sequence(elements: Vec<Self>) -> Self {
        let length = [elements.len() as i64];
        Self(Rc::new(Contents::Sequence(elements, length)))
    }

    pub fn absent() -> Self {
        Self(Rc::new(Contents::Absent))
    }

    pub fn elements(&self) -> Result<&[Self]> {
        let Contents::Sequence(elements, _) = &*self.0 else { bail!("the value is not a sequence") };
        Ok(elements)
    }

    pub fn on_device(&self) -> Option<&Array> {
        if let Contents::Tensor(array, _) = &*self.0 { array.get() } else { None }
    }

    pub fn on_host(&self) -> Option<&Tensor> {
        if let Contents::Tensor(_, tensor) = &*self.0 { tensor.get() } else { None }
    }

    /// All that it holds on the device.
    pub fn arrays(&self) -> impl Iterator<Item = &Array> {
        let elements = if let Contents::Sequence(elements, _) = &*self.0 { elements.as_slice() } else { &[] };
        elements.iter().chain([self]).filter_map(Self::on_device)
    }

    /// Whether the host can read the elements without waiting for the device.
    pub fn is_at_hand(&self) -> bool {
        self.on_host().is_some() || self.on_device().is_some_and(Array::is_on_host)
    }

    pub fn array(&self) -> Result<&Array> {
        if let Contents::Tensor(array, tensor) = &*self.0
            && let (None, Some(tensor)) = (array.get(), tensor.get())
        {
            let _ = array.set(Array::from_tensor(tensor)?);
        }
        self.on_device().context("the value is not a tensor")
    }

    /// Waits for the device if the elements are only there.
    pub fn tensor(&self) -> Result<&Tensor> {
        if let Contents::Tensor(array, tensor) = &*self.0
            && let (Some(array), None) = (array.get(), tensor.get())
        {
            let _ = tensor.set(array.read_back()?);
        }
        self.on_host().context("the value is not a tensor")
    }

    /// A tensor's dimensions, a sequence's length, or [`Self::ABSENT_SHAPE`].
    pub fn shape(&self) -> &[i64] {
        if let Contents::Sequence(_, length) = &*self.0 {
            return length;
        }
        self.on_device().map(Array::shape).or(self.on_host().map(Tensor::shape)).unwrap_or(Self::ABSENT_SHAPE)
    }

    /// `None` unless it is a tensor.
    pub fn dtype(&self) -> Option<DType> {
        self.on_device().map(Array::dtype).or(self.on_host().map(Tensor::dtype))
    }
}
