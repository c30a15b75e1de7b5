//! One run's inputs and outputs, in the host's memory.

use std::cell::Cell;
use std::ffi::c_void;
use std::{mem, ptr, slice};

use anyhow::{Context as _, Result, ensure};
use ort_sys::{OrtKernelContext, OrtValue};

use crate::ir::{DType, Shape, Tensor, shape};

pub struct Context(pub(super) *mut OrtKernelContext);

// SAFETY: the host's thread waits inside `Compute` while one other thread uses the context.
unsafe impl Sync for Context {}

pub struct Input<'a> {
    pub dtype: DType,
    pub shape: Shape,
    /// Cells, because the caller may have bound an output to the same buffer.
    pub memory: &'a [Cell<u8>],
}

/// The C API numbers three types differently from ONNX.
pub(super) fn element_type(code: i32) -> Option<DType> {
    match code {
        24 => Some(DType::U2),
        25 => Some(DType::I2),
        26 => Some(DType::F8E8M0),
        _ => DType::from_onnx(code.into()),
    }
}

/// # Safety
///
/// `value` and its bytes must outlive `'a`.
pub(super) unsafe fn tensor<'a>(value: *const OrtValue) -> Result<Input<'a>> {
    ensure!(!value.is_null() && get!(HasValue(value) -> 0i32)? != 0, "the host passed no tensor");
    let mut code = 0i32;
    let mut dims = ptr::null();
    let mut rank = 0;
    // The code is read as an integer, since a newer host has types that the enum lacks.
    ort!(GetTensorElementTypeAndShapeDataReference(value, (&raw mut code).cast(), &mut dims, &mut rank))?;
    let dtype = element_type(code).context("the tensor is not numeric")?;
    let size = get!(GetTensorSizeInBytes(value) -> 0usize)?;
    let data = get!(GetTensorData(value) -> ptr::null::<c_void>())?;
    // SAFETY: the host just described these dimensions and bytes.
    unsafe {
        let memory = if size == 0 { &[] } else { slice::from_raw_parts(data.cast(), size) };
        Ok(Input { dtype, shape: (0..rank).map(|axis| *dims.add(axis)).collect(), memory })
    }
}

/// # Safety
///
/// `value` must be alive.
pub(super) unsafe fn copy_of(value: *const OrtValue) -> Result<Tensor> {
    // SAFETY: as documented.
    unsafe { tensor(value) }?.to_tensor()
}

impl Input<'_> {
    pub fn to_tensor(&self) -> Result<Tensor> {
        let mut bytes: Vec<u8> = self.memory.iter().map(Cell::get).collect();
        if self.dtype.bits() < 8 {
            let packed = mem::replace(&mut bytes, vec![0; shape::element_count(&self.shape)?]);
            self.dtype.unpack(&packed, &mut bytes);
        }
        Tensor::from_bytes(self.dtype, &self.shape, bytes)
    }
}

impl Context {
    /// Warns in the session's log.
    pub fn warn(&self, message: &str) {
        let mut logger = std::ptr::null();
        if ort!(KernelContext_GetLogger(self.0, &mut logger)).is_ok() {
            super::Logger(logger).warn(message);
        }
    }

    pub fn input(&self, index: usize) -> Result<Input<'_>> {
        let value = get!(KernelContext_GetInput(self.0, index) -> ptr::null::<OrtValue>())?;
        // SAFETY: inputs live as long as the context.
        unsafe { tensor(value) }
    }

    /// The size of each input, or zero if it is not a tensor.
    pub fn input_bytes(&self) -> Result<Vec<usize>> {
        let count = get!(KernelContext_GetInputCount(self.0) -> 0usize)?;
        Ok((0..count).map(|index| self.input(index).map_or(0, |input| input.memory.len())).collect())
    }

    /// The output's buffer, which the first call allocates unless the caller bound one.
    pub fn output(&self, index: usize, shape: &[i64]) -> Result<&[Cell<u8>]> {
        let value = get!(KernelContext_GetOutput(self.0, index, shape.as_ptr(), shape.len()) -> ptr::null::<OrtValue>())?;
        // SAFETY: outputs live as long as the context.
        Ok(unsafe { tensor(value) }?.memory)
    }
}
