//! Moving bytes between the host and MLX.

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::Arc;
use std::{ptr, slice};

use anyhow::{Result, ensure};

use crate::ir::{DType, Number, Tensor, shape};
use crate::mlx::array::raw::{raw_dtype, raw_shape};
use crate::mlx::array::size;
use crate::mlx::backend::{cuda, quirks, stream};
use crate::mlx::runtime::{counters, events, state};
use crate::mlx::{Array, Device, eval};
use crate::sys::mlx::*;

/// The caller's bytes. They are cells because an input and an output may be the same buffer.
pub type Memory<'a> = &'a [Cell<u8>];

/// CUDA's allocator keeps arrays of up to this size in host memory that the GPU reads in place.
const MOST_POOLED_BYTES: usize = 8;

enum Location<'a> {
    Host(Memory<'a>),
    /// An address in CUDA's device memory.
    Device(u64),
}

/// Gives MLX the address of an array's bytes when it comes to copy them.
pub(super) type Source = Box<dyn Fn() -> *const u8 + Send + Sync>;

unsafe extern "C" fn source_address(source: *const c_void) -> *const c_void {
    // SAFETY: the shim passes back the box that `Array::loaded` gave it.
    unsafe { (*source.cast::<Source>())().cast() }
}

unsafe extern "C" fn release_source(source: *mut c_void) {
    // SAFETY: the shim calls this once, with the box that `Array::loaded` gave it.
    drop(unsafe { Box::from_raw(source.cast::<Source>()) });
}

impl Array {
    /// A new array of zeros, whose row-major bytes `fill` may then write.
    pub fn filled(dtype: DType, dims: &[i64], fill: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<Self> {
        let write = |data: *mut u8, length| {
            // SAFETY: the buffer has this length and no other user, and is zeroed before it is lent.
            fill(unsafe {
                data.write_bytes(0, length);
                slice::from_raw_parts_mut(data, length)
            })
        };
        // SAFETY: it writes every byte.
        unsafe { Self::supplied(dtype, dims, write) }
    }

    /// An array with no elements.
    pub fn empty(dtype: DType, dims: &[i64]) -> Result<Self> {
        Self::from_bytes(dtype, dims, &[])
    }

    /// A copy of row-major bytes.
    pub fn from_bytes(dtype: DType, dims: &[i64], bytes: &[u8]) -> Result<Self> {
        let write = |data: *mut u8, length| {
            ensure!(length == bytes.len(), "{} bytes do not make a {dtype}{dims:?}", bytes.len());
            // SAFETY: both have this length, and the new buffer overlaps nothing.
            unsafe { data.copy_from_nonoverlapping(bytes.as_ptr(), length) };
            Ok(())
        };
        // SAFETY: it writes every byte, or fails.
        unsafe { Self::supplied(dtype, dims, write) }
    }

    pub fn from_tensor(tensor: &Tensor) -> Result<Self> {
        Self::from_bytes(tensor.dtype(), tensor.shape(), tensor.bytes())
    }

    /// A new array whose bytes the host supplies.
    ///
    /// # Safety
    ///
    /// `write` is given the address and length of uninitialized bytes, and writes all of them or fails.
    unsafe fn supplied(
        dtype: DType,
        dims: &[i64],
        write: impl FnOnce(*mut u8, usize) -> Result<()>,
    ) -> Result<Self> {
        let raw = raw_shape(dims)?;
        let nbytes = shape::element_count(dims)? * dtype.size();
        size::fits_on_host(nbytes)?;
        state::with(|state| state.work.effects.supplied_bytes += nbytes);
        if quirks::SEPARATE_MEMORY.is_present() && nbytes > MOST_POOLED_BYTES {
            let mut bytes = Vec::with_capacity(nbytes);
            write(bytes.as_mut_ptr(), nbytes)?;
            // SAFETY: that has written them.
            unsafe { bytes.set_len(nbytes) };
            return Ok(Self::uploaded(dtype, dims, Arc::new(bytes))?.usable_anywhere());
        }
        let mut data = ptr::null_mut();
        let array = Self::build(|result, _| {
            call!(ort_mlx_array_allocate(result, &mut data, raw.as_ptr(), raw.len(), raw_dtype(dtype)))
        })?;
        let data = if nbytes == 0 { ptr::dangling_mut() } else { data.cast::<u8>() };
        write(data, nbytes)?;
        Ok(array.with_lineage(|lineage| lineage.host_bytes = Some(data)).usable_anywhere())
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
    pub(super) unsafe fn loaded(dtype: DType, dims: &[i64], source: Source) -> Result<Self> {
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
        if quirks::SEPARATE_MEMORY.is_present() { load() } else { stream::on_device(Device::Cpu, load) }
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

    /// The row-major bytes, if the host supplied them.
    pub(in crate::mlx) fn host_bytes(&self) -> Option<&[u8]> {
        self.assert_in_scope();
        // SAFETY: this handle keeps the bytes alive, and keeps MLX from overwriting them.
        let bytes = unsafe { slice::from_raw_parts(self.lineage().host_bytes?, self.nbytes()) };
        state::with(|state| state.work.effects.read_host_elements = true);
        Some(bytes)
    }

    /// The elements, if the host supplied them.
    pub(in crate::mlx) fn host_numbers(&self) -> Option<impl Iterator<Item = Number>> {
        Some(self.host_bytes()?.chunks_exact(self.dtype().size()).map(|element| self.dtype().decode(element)))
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
        self.assert_in_scope();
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
            state::with(|state| state.work.effects.read_host_elements = true);
            return self.to_tensor();
        }
        let _span = events::span("read back");
        let row_major = self.contiguous()?;
        eval(&[&row_major])?;
        counters::READ_BACKS.add(1);
        state::with(|state| state.work.read_backs += 1);
        row_major.to_tensor()
    }

    /// A copy of an array that was evaluated after [`Self::contiguous`].
    pub fn to_tensor(&self) -> Result<Tensor> {
        size::fits_on_host(self.nbytes())?;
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
