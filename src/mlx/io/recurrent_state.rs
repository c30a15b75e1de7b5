//! Updating a recurrent state in the caller's buffer, when the update depends on what the state holds.
//!
//! MLX holds a kernel's operands until the device has run it, and overwrites none that is held. So the
//! reader gets an array of its own on the same memory.

use std::cell::Cell;
use std::slice;

use anyhow::{Context, Result};

use super::borrow::CallerMemory;
use super::kv_cache::KvCache;
use crate::mlx::Array;
use crate::mlx::array::list::List;
use crate::sys::mlx::*;

impl Array {
    /// If MLX may overwrite this array in the caller's buffer, one that shows the same bytes and does not
    /// stand in the way. Only a product may read it, since that never overwrites an operand, and whatever
    /// may overwrite ours has to depend on that product.
    pub fn second_view(&self) -> Result<Option<Self>> {
        let (Some(KvCache::Writable), Some(address)) = (&self.lineage().kv_cache, self.lineage().host_bytes)
        else {
            return Ok(None);
        };
        self.assert_in_scope();
        // SAFETY: the caller's memory outlasts our scope, which is also that of the new array.
        let wrapped = unsafe {
            let memory = slice::from_raw_parts(address.cast::<Cell<u8>>(), self.nbytes());
            CallerMemory::already_lent().wrap(self.dtype(), self.shape(), memory)?
        };
        Ok(wrapped.map(|(array, _)| array))
    }

    /// The same elements, but nothing reads them before `earlier` has been computed.
    pub fn after(&self, earlier: &Self) -> Result<Self> {
        let mut results = List::new([])?;
        let ours = List::new([self])?;
        let earlier = List::new([earlier])?;
        call!(mlx_depends(&mut results.0, ours.0, earlier.0))?;
        List::arrays(results.0)?.pop().context("MLX gave no result")
    }
}
