//! Moving bytes between the host and MLX, and borrowing them where the back end can.

use std::cell::Cell;
use std::ffi::c_void;
use std::marker::PhantomData;
use std::sync::Arc;
use std::{ptr, slice};

use anyhow::{Result, ensure};

use crate::ir::{DType, Number, Tensor, shape};
use crate::mlx::array::guard;
use crate::mlx::array::{raw_dtype, raw_shape};
use crate::mlx::backend::cuda;
use crate::mlx::backend::device;
use crate::mlx::backend::quirks;
use crate::mlx::compile::graph;
use crate::mlx::runtime::counters;
use crate::mlx::runtime::eval;
use crate::mlx::{Array, Device, eval};
use crate::sys::mlx::*;
use crate::trace;

/// The caller's bytes. They are cells because an input and an output may be the same buffer.
pub type Memory<'a> = &'a [Cell<u8>];

/// Metal wraps only whole pages of this size.
const METAL_PAGE: usize = 16 << 10;

/// CUDA's allocator keeps arrays of up to this size in host memory that the GPU reads in place.
const MOST_POOLED_BYTES: usize = 8;

enum Location<'a> {
    Host(Memory<'a>),
    /// An address in CUDA's device memory.
    Device(u64),
}

/// Gives MLX the address of an array's bytes when it comes to copy them.
type Source = Box<dyn Fn() -> *const u8 + Send + Sync>;

unsafe extern "C" fn source_address(source: *const c_void) -> *const c_void {
    // SAFETY: the shim passes back the box that `Array::loaded` gave it.
    unsafe { (*source.cast::<Source>())().cast() }
}

unsafe extern "C" fn release_source(source: *mut c_void) {
    // SAFETY: the shim calls this once, with the box that `Array::loaded` gave it.
    drop(unsafe { Box::from_raw(source.cast::<Source>()) });
}

impl Array {
    /// A new array whose row-major bytes `fill` writes.
    pub fn filled(dtype: DType, dims: &[i64], fill: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<Self> {
        let raw = raw_shape(dims)?;
        let nbytes = shape::element_count(dims)? * dtype.size();
        guard::fits_on_host(nbytes)?;
        graph::note(|effects| effects.supplied_bytes += nbytes);
        if quirks::SEPARATE_MEMORY.is_present() && nbytes > MOST_POOLED_BYTES {
            let mut bytes = vec![0; nbytes];
            fill(&mut bytes)?;
            return Self::uploaded(dtype, dims, Arc::new(bytes));
        }
        let mut data = ptr::null_mut();
        let array = Self::build(|result, _| {
            call!(ort_mlx_array_allocate(result, &mut data, raw.as_ptr(), raw.len(), raw_dtype(dtype)))
        })?;
        let data = if nbytes == 0 { ptr::dangling_mut() } else { data.cast::<u8>() };
        // SAFETY: the new buffer has `nbytes` bytes, nothing else refers to it, and `fill` only writes.
        fill(unsafe { slice::from_raw_parts_mut(data, nbytes) })?;
        Ok(array.with_lineage(|lineage| lineage.host_bytes = Some(data)))
    }

    /// An array in the device's own memory, with a copy on the host for the guards to read.
    fn uploaded(dtype: DType, dims: &[i64], bytes: Arc<Vec<u8>>) -> Result<Self> {
        let source = Arc::clone(&bytes);
        // SAFETY: the closure owns the array's bytes.
        let array = unsafe { Self::loaded(dtype, dims, Box::new(move || source.as_ptr())) }?;
        Ok(array.with_lineage(|lineage| {
            lineage.host_bytes = Some(bytes.as_ptr());
            lineage.host_copy = Some(bytes);
        }))
    }

    /// An array that is copied from the host when it is evaluated.
    ///
    /// # Safety
    ///
    /// Whenever that happens, `source` gives the address of all of its row-major bytes.
    unsafe fn loaded(dtype: DType, dims: &[i64], source: Source) -> Result<Self> {
        let raw = raw_shape(dims)?;
        let load = || {
            view!(ort_mlx_array_load(
                raw.as_ptr(),
                raw.len(),
                raw_dtype(dtype),
                Some(source_address),
                Box::into_raw(Box::new(source)).cast(),
                Some(release_source)
            ))
        };
        // Where the memory is shared, only the CPU has a kernel for this.
        if quirks::SEPARATE_MEMORY.is_present() { load() } else { device::with(Device::Cpu, load) }
    }

    /// This array as a weight that outlives the run: on the device, with no large copy on the host.
    pub fn resident(&self) -> Result<Self> {
        if self.lineage().host_copy.is_none() {
            return Ok(self.clone());
        }
        counters::uncounted(|| eval(&[self]))?;
        // The host goes on reading tables of indices and shapes, which spares guards and read-backs.
        if !self.dtype().is_float() && self.size() <= Tensor::WORTH_A_READ_BACK {
            return Ok(self.clone());
        }
        let same = Self::build(|result, _| call!(mlx_array_set(result, self.raw())))?;
        Ok(same.with_lineage(|lineage| lineage.fills_buffer = true))
    }

    pub fn from_tensor(tensor: &Tensor) -> Result<Self> {
        Self::filled(tensor.dtype(), tensor.shape(), |bytes| {
            bytes.copy_from_slice(tensor.bytes());
            Ok(())
        })
    }

    /// The elements, if the host supplied them.
    pub(in crate::mlx) fn host_numbers(&self) -> Option<impl Iterator<Item = Number>> {
        // SAFETY: this handle keeps the bytes alive, and keeps MLX from overwriting them.
        let bytes = unsafe { slice::from_raw_parts(self.lineage().host_bytes?, self.nbytes()) };
        graph::note(|effects| effects.peeked = true);
        Some(bytes.chunks_exact(self.dtype().size()).map(|element| self.dtype().decode(element)))
    }

    /// Whether reading the elements needs no evaluation.
    pub fn is_on_host(&self) -> bool {
        self.lineage().host_bytes.is_some() || self.size() == 0
    }

    /// Where the row-major bytes are of an array that was evaluated after [`Self::contiguous`].
    fn location(&self) -> Result<Location<'_>> {
        if self.size() == 0 {
            return Ok(Location::Host(&[]));
        }
        let supplied = self.lineage().host_bytes;
        if supplied.is_none() {
            let mut is_ready = false;
            let mut is_row_major = false;
            call!(_mlx_array_is_available(&mut is_ready, self.raw()))?;
            call!(_mlx_array_is_row_contiguous(&mut is_row_major, self.raw()))?;
            ensure!(is_ready && is_row_major, "read {self} before it was evaluated");
            let mut on_device = 0;
            call!(ort_mlx_array_device_address(&mut on_device, self.raw()))?;
            if on_device != 0 {
                return Ok(Location::Device(on_device));
            }
        }
        // SAFETY: the bytes are computed and row-major, and this handle keeps them alive.
        Ok(Location::Host(unsafe {
            let address = supplied.unwrap_or_else(|| mlx_array_data_uint8(self.raw()));
            slice::from_raw_parts(address.cast(), self.nbytes())
        }))
    }

    /// The bytes of an array that was evaluated after [`Self::contiguous`], if the host can address them.
    pub fn memory(&self) -> Result<Option<Memory<'_>>> {
        Ok(match self.location()? {
            Location::Host(memory) => Some(memory),
            Location::Device(_) => None,
        })
    }

    /// Copies those bytes from wherever they are. The two may overlap.
    fn copy_bytes(&self, target: Memory) -> Result<()> {
        ensure!(target.len() == self.nbytes(), "the output buffer does not fit {self}");
        let target_address = target.as_ptr().cast::<u8>().cast_mut();
        match self.location()? {
            // SAFETY: both have this length, cells may be written, and `copy` allows overlap.
            Location::Host(source) => unsafe {
                ptr::copy(source.as_ptr().cast(), target_address, target.len())
            },
            // SAFETY: likewise, and the array is evaluated.
            Location::Device(source) => unsafe { cuda::copy_to_host(source, target_address, target.len()) }?,
        }
        Ok(())
    }

    /// The elements on the host. Unless they came from there, this waits for the device.
    pub fn read_back(&self) -> Result<Tensor> {
        if self.is_on_host() {
            graph::note(|effects| effects.peeked = true);
            return self.to_tensor();
        }
        let _span = trace::span("read back");
        let row_major = self.contiguous()?;
        eval(&[&row_major])?;
        counters::READ_BACKS.add(1);
        row_major.to_tensor()
    }

    /// A copy of an array that was evaluated after [`Self::contiguous`].
    pub fn to_tensor(&self) -> Result<Tensor> {
        guard::fits_on_host(self.nbytes())?;
        let mut bytes = vec![0; self.nbytes()];
        self.copy_bytes(Cell::from_mut(bytes.as_mut_slice()).as_slice_of_cells())?;
        Tensor::from_bytes(self.dtype(), self.shape(), bytes)
    }

    /// Like [`Self::to_tensor`], stored into `target` as ONNX stores `dtype`.
    pub fn copy_to(&self, dtype: DType, target: Memory) -> Result<()> {
        ensure!(target.len() == dtype.packed_size(self.size()), "the output buffer does not fit {self}");
        if dtype.bits() < 8 {
            let mut packed = vec![0; target.len()];
            dtype.pack(self.to_tensor()?.bytes(), &mut packed);
            target.iter().zip(packed).for_each(|(cell, byte)| cell.set(byte));
        } else if !self.memory()?.is_some_and(|source| ptr::eq(source, target)) {
            counters::COPIED_BYTES.add(target.len());
            self.copy_bytes(target)?;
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
        if let Some((array, _)) = self.wrap(dtype, dims, memory)? {
            return Ok(array);
        }
        if quirks::SEPARATE_MEMORY.is_present() && dtype.bits() >= 8 {
            let array = self.copy_on_demand(dtype, dims, memory)?;
            return Ok(array.with_lineage(|lineage| lineage.host_bytes = Some(memory.as_ptr().cast())));
        }
        self.copy(dtype, dims, memory)
    }

    /// An array that copies `memory` only if it is evaluated.
    pub(in crate::mlx) fn copy_on_demand(
        &self,
        dtype: DType,
        dims: &[i64],
        memory: Memory<'a>,
    ) -> Result<Array> {
        let length = memory.len();
        ensure!(length == shape::element_count(dims)? * dtype.size(), "the buffer does not fit {dims:?}");
        let address = memory.as_ptr() as usize;
        let source = move || {
            counters::COPIED_BYTES.add(length);
            address as *const u8
        };
        // SAFETY: the memory has the array's length, and the loan lasts until the device is done.
        unsafe { Array::loaded(dtype, dims, Box::new(source)) }
    }

    /// An array on `memory` itself, and the size of the buffer that MLX sees around it.
    pub(in crate::mlx) fn wrap(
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
        let (page, alignment) =
            if quirks::WRAPS_WHOLE_PAGES.is_present() { (METAL_PAGE, 16) } else { (1, dtype.size()) };
        let can_wrap = !quirks::SEPARATE_MEMORY.is_present() && dtype.bits() >= 8 && !memory.is_empty();
        if can_wrap && address.is_multiple_of(alignment) {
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
        counters::COPIED_BYTES.add(stored.len());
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
        // A run that succeeded has left nothing in flight.
        eval::abandon();
        guard::take_checks();
    }
}
