//! Moving bytes between the host and MLX, and borrowing them where the back end can.

use std::cell::Cell;
use std::ffi::c_void;
use std::marker::PhantomData;
use std::{ptr, slice};

use anyhow::{Result, ensure};

use super::array::{raw_dtype, raw_shape};
use super::{Array, Device, eval, evaluate, guard, replay, tally};
use crate::ir::{DType, Number, Tensor, shape};
use crate::sys::mlx::*;
use crate::trace;

/// The caller's bytes. They are cells because an input and an output may be the same buffer.
pub type Memory<'a> = &'a [Cell<u8>];

/// Metal wraps only whole pages of this size.
const METAL_PAGE: usize = 16 << 10;

impl Array {
    /// A new array whose row-major bytes `fill` writes in place.
    pub fn filled(dtype: DType, dims: &[i64], fill: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<Self> {
        let (raw, mut data) = (raw_shape(dims)?, ptr::null_mut());
        let nbytes = shape::element_count(dims)? * dtype.size();
        guard::fits_in_memory(nbytes)?;
        replay::note(|effects| effects.supplied_bytes += nbytes);
        let array = Self::build(|result, _| {
            call!(ort_mlx_array_allocate(result, &mut data, raw.as_ptr(), raw.len(), raw_dtype(dtype)))
        })?;
        let data = if nbytes == 0 { ptr::dangling_mut() } else { data.cast::<u8>() };
        // SAFETY: the new buffer has `nbytes` bytes, nothing else refers to it, and `fill` only writes.
        fill(unsafe { slice::from_raw_parts_mut(data, nbytes) })?;
        Ok(array.with_lineage(|lineage| lineage.host_bytes = Some(data)))
    }

    pub fn from_tensor(tensor: &Tensor) -> Result<Self> {
        Self::filled(tensor.dtype(), tensor.shape(), |bytes| {
            bytes.copy_from_slice(tensor.bytes());
            Ok(())
        })
    }

    /// The elements, if the host supplied them.
    pub(super) fn host_numbers(&self) -> Option<impl Iterator<Item = Number>> {
        // SAFETY: this handle keeps the bytes alive, and keeps MLX from overwriting them.
        let bytes = unsafe { slice::from_raw_parts(self.lineage().host_bytes?, self.nbytes()) };
        replay::note(|effects| effects.peeked = true);
        Some(bytes.chunks_exact(self.dtype().size()).map(|element| self.dtype().decode(element)))
    }

    /// Whether reading the elements needs no evaluation.
    pub fn is_on_host(&self) -> bool {
        self.lineage().host_bytes.is_some() || self.size() == 0
    }

    /// The row-major bytes of an array that was evaluated after [`Self::contiguous`].
    pub fn memory(&self) -> Result<Memory<'_>> {
        if self.size() == 0 {
            return Ok(&[]);
        }
        let (mut ready, mut row_major) = (false, false);
        call!(_mlx_array_is_available(&mut ready, self.raw()))?;
        call!(_mlx_array_is_row_contiguous(&mut row_major, self.raw()))?;
        ensure!(ready && row_major, "read {self} before it was evaluated");
        // SAFETY: the array is evaluated and row-major, and this handle keeps its bytes alive.
        Ok(unsafe { slice::from_raw_parts(mlx_array_data_uint8(self.raw()).cast(), self.nbytes()) })
    }

    /// The elements on the host. Unless they came from there, this waits for the device.
    pub fn read_back(&self) -> Result<Tensor> {
        if self.is_on_host() {
            replay::note(|effects| effects.peeked = true);
            return self.to_tensor();
        }
        let _span = trace::span("read back");
        let row_major = self.contiguous()?;
        eval(&[&row_major])?;
        tally::READ_BACKS.add(1);
        row_major.to_tensor()
    }

    /// Like [`Self::memory`], as a copy.
    pub fn to_tensor(&self) -> Result<Tensor> {
        Tensor::from_bytes(self.dtype(), self.shape(), self.memory()?.iter().map(Cell::get).collect())
    }

    /// Like [`Self::memory`], stored into `target` as ONNX stores `dtype`.
    pub fn copy_to(&self, dtype: DType, target: Memory) -> Result<()> {
        let source = self.memory()?;
        ensure!(target.len() == dtype.packed_size(self.size()), "the output buffer does not fit {self}");
        if dtype.bits() < 8 {
            let mut packed = vec![0; target.len()];
            dtype.pack(self.to_tensor()?.bytes(), &mut packed);
            target.iter().zip(packed).for_each(|(cell, byte)| cell.set(byte));
        } else if !ptr::eq(source, target) {
            tally::COPIED_BYTES.add(target.len());
            // SAFETY: both have this length, cells may be written, and `copy` allows overlap.
            unsafe { ptr::copy(source.as_ptr(), target.as_ptr().cast_mut(), target.len()) };
        }
        Ok(())
    }
}

/// The span of one run's use of the caller's memory. Dropping it waits for the device, so drop
/// every array that it lent no earlier, and keep none of them for later runs.
#[derive(Default)]
pub struct Loans<'a>(PhantomData<Memory<'a>>);

impl<'a> Loans<'a> {
    /// An array on `memory` itself if the back end can wrap it, otherwise a copy. MLX overwrites it
    /// unless a clone is held until this is dropped.
    pub fn borrow(&self, dtype: DType, dims: &[i64], memory: Memory<'a>) -> Result<Array> {
        self.wrap(dtype, dims, memory)?.map_or_else(|| self.copy(dtype, dims, memory), |(array, _)| Ok(array))
    }

    /// An array on `memory` itself, and the size of the buffer that MLX sees around it.
    pub(super) fn wrap(
        &self,
        dtype: DType,
        dims: &[i64],
        memory: Memory<'a>,
    ) -> Result<Option<(Array, usize)>> {
        let (raw, address) = (raw_shape(dims)?, memory.as_ptr() as usize);
        ensure!(
            memory.len() == dtype.packed_size(shape::element_count(dims)?),
            "the buffer does not fit {dims:?}"
        );
        // Metal's kernels load vectors. On a Mac even the CPU's buffers are Metal's.
        let paged = Device::current() != Device::Cpu || cfg!(target_os = "macos");
        let (page, alignment) = if paged { (METAL_PAGE, 16) } else { (1, dtype.size()) };
        if dtype.bits() >= 8 && !memory.is_empty() && address.is_multiple_of(alignment) {
            let offset = address % page;
            let span = (offset + memory.len()).next_multiple_of(page);
            let base = memory.as_ptr().wrapping_sub(offset) as *mut c_void;
            let wrapped = Array::build(|result, _| {
                call!(ort_mlx_array_borrow(
                    result,
                    base,
                    span,
                    offset,
                    raw.as_ptr(),
                    raw.len(),
                    raw_dtype(dtype)
                ))
            });
            if let Ok(array) = wrapped {
                let array = array.with_lineage(|lineage| lineage.host_bytes = Some(memory.as_ptr().cast()));
                return Ok(Some((array, span)));
            }
        }
        Ok(None)
    }

    pub fn copy(&self, dtype: DType, dims: &[i64], memory: Memory<'a>) -> Result<Array> {
        // SAFETY: cells have the layout of bytes, and nothing writes them while this slice lives.
        let stored = unsafe { slice::from_raw_parts(memory.as_ptr().cast::<u8>(), memory.len()) };
        let _span = trace::span_with("copy input", || serde_json::json!({ "bytes": stored.len() }));
        tally::COPIED_BYTES.add(stored.len());
        Array::filled(dtype, dims, |elements| {
            if dtype.bits() < 8 {
                dtype.unpack(stored, elements)
            } else {
                elements.copy_from_slice(stored)
            }
            Ok(())
        })
    }
}

impl Drop for Loans<'_> {
    fn drop(&mut self) {
        // Only a run that has failed already leaves an error here; it must not reach the next one.
        if let Err(error) = evaluate::synchronize() {
            log::debug!("discarded with a failed run: {error:#}");
        }
        guard::take_checks();
    }
}
