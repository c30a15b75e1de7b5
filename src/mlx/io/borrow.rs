//! Arrays on the caller's own memory, where the back end can wrap it.

use std::collections::HashMap;
use std::ffi::c_void;
use std::marker::PhantomData;
use std::slice;

use anyhow::{Result, ensure};

use super::transfer::Memory;
use crate::ir::{DType, shape};
use crate::mlx::Array;
use crate::mlx::array::raw::{raw_dtype, raw_shape};
use crate::mlx::backend::quirks;
use crate::mlx::runtime::ledger::Borrowed;
use crate::mlx::runtime::state::{self, Scope};
use crate::mlx::runtime::{counters, eval, events};
use crate::sys::mlx::*;

/// Metal wraps only whole pages of this size.
const METAL_PAGE: usize = 16 << 10;

/// Makes arrays of memory that lasts for `'a`. The lifetime is invariant, so it spans all of [`Self::lend`].
pub struct CallerMemory<'a>(PhantomData<fn(Memory<'a>) -> Memory<'a>>);

impl<'a> CallerMemory<'a> {
    /// Runs `work` in a scope of its own, and then waits for the device. Any array that it built may
    /// refer to the caller's memory, so using one afterwards panics, unless it is a copy.
    pub fn lend<R>(work: impl FnOnce(&Self) -> Result<R>) -> Result<R> {
        // A run that succeeded has left nothing in flight.
        scopeguard::defer! {
            eval::abandon();
            state::with(|state| state.borrowed.clear());
        }
        let scoped =
            || state::replacing(|state| &mut state.scope, Scope::unique(), || work(&Self(PhantomData))).0;
        state::replacing(|state| &mut state.scalars, Some(HashMap::new()), scoped).0
    }

    /// # Safety
    /// The memory that this is used for must have been lent to the scope that is in progress.
    pub(super) unsafe fn already_lent() -> Self {
        Self(PhantomData)
    }

    /// An array on `memory` itself if the back end can wrap it, otherwise a copy. MLX may overwrite it,
    /// unless a clone is held until the device is done.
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

    /// Has `result` computed straight into `memory`, if one of our CPU kernels has yet to compute it. No other
    /// array may be on that memory.
    pub fn aim(&self, result: &Array, memory: Memory<'a>) -> Result<()> {
        let fits =
            memory.len() == result.nbytes() && memory.as_ptr().addr().is_multiple_of(result.dtype().size());
        if !fits || !quirks::SCALAR_KERNELS.is_present() {
            return Ok(());
        }
        call!(ort_mlx_cpu_kernel_aim(result.raw(), memory.as_ptr().cast_mut().cast()))
    }

    /// An array that copies `memory` only if it is evaluated.
    pub(super) fn copy_on_demand(&self, dtype: DType, dims: &[i64], memory: Memory<'a>) -> Result<Array> {
        let length = memory.len();
        ensure!(length == shape::element_count(dims)? * dtype.size(), "the buffer does not fit {dims:?}");
        let address = memory.as_ptr() as usize;
        let source = move || {
            counters::COPIED_BYTES.add(length);
            address as *const u8
        };
        // SAFETY: the memory has the array's length, and `lend` waits for the device before it ends.
        unsafe { Array::loaded(dtype, dims, Box::new(source)) }
    }

    /// An array on `memory` itself, and the size of the buffer that MLX sees around it.
    pub(super) fn wrap(
        &self,
        dtype: DType,
        dims: &[i64],
        memory: Memory<'a>,
    ) -> Result<Option<(Array, usize)>> {
        let raw = raw_shape(dims)?;
        let address = memory.as_ptr() as usize;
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
            let borrowed = Borrowed::new(
                memory.len(),
                if quirks::COUNTS_WRAPPED_MEMORY.is_present() { span } else { 0 },
            )?;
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
                state::with(|state| state.borrowed.push(borrowed));
                let array = array.with_lineage(|lineage| lineage.host_bytes = Some(memory.as_ptr().cast()));
                return Ok(Some((array, span)));
            }
        }
        Ok(None)
    }

    pub fn copy(&self, dtype: DType, dims: &[i64], memory: Memory<'a>) -> Result<Array> {
        // SAFETY: cells have the layout of bytes, and nothing writes them while this slice lives.
        let stored = unsafe { slice::from_raw_parts(memory.as_ptr().cast::<u8>(), memory.len()) };
        let _span = events::span_with("copy input", || serde_json::json!({ "bytes": stored.len() }));
        counters::COPIED_BYTES.add(stored.len());
        if dtype.bits() >= 8 {
            return Array::from_bytes(dtype, dims, stored);
        }
        Array::filled(dtype, dims, |elements| {
            dtype.unpack(stored, elements);
            Ok(())
        })
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::panic::{AssertUnwindSafe, catch_unwind};

    use super::*;
    use crate::mlx::{Device, on_owner};

    #[test]
    fn only_an_array_with_bytes_of_its_own_outlives_the_run() {
        let check = || {
            let mut bytes = vec![7u8; 1 << 16];
            let memory = Cell::from_mut(bytes.as_mut_slice()).as_slice_of_cells();
            let [borrowed, derived, copied] = CallerMemory::lend(|caller| {
                let borrowed = caller.borrow(DType::U8, &[1 << 16], memory)?;
                Ok([borrowed.clone(), borrowed.add(1)?, caller.copy(DType::U8, &[1 << 16], memory)?])
            })?;
            drop(bytes);
            for array in [borrowed, derived] {
                assert!(catch_unwind(AssertUnwindSafe(|| array.read_back())).is_err());
            }
            assert_eq!(copied.read_back()?.ints()[0], 7);
            Ok(())
        };
        on_owner(Device::Cpu, check).unwrap();
    }
}
