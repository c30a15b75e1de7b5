//! mlx-c's list of arrays.

use anyhow::Result;

use crate::mlx::Array;
use crate::mlx::runtime::error::check;
use crate::sys::mlx::*;

pub(in crate::mlx) struct List(pub mlx_vector_array);

impl List {
    pub fn new<'a>(arrays: impl IntoIterator<Item = &'a Array>) -> Result<Self> {
        let handles: Vec<_> = arrays.into_iter().map(Array::raw).collect();
        // SAFETY: the handles are live, and the list takes references of its own.
        let list = Self(unsafe { mlx_vector_array_new_data(handles.as_ptr(), handles.len()) });
        check(list.0.ctx.is_null().into())?;
        Ok(list)
    }

    pub fn arrays(list: mlx_vector_array) -> Result<Vec<Array>> {
        // SAFETY: the list is live.
        let count = unsafe { mlx_vector_array_size(list) };
        (0..count)
            .map(|index| Array::build(|result, _| call!(mlx_vector_array_get(result, list, index))))
            .collect()
    }
}

impl Drop for List {
    fn drop(&mut self) {
        // SAFETY: the handle is ours alone.
        unsafe { mlx_vector_array_free(self.0) };
    }
}
