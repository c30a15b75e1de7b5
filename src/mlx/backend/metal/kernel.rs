//! Adds a kernel of ours to MLX's graph.

use std::ffi::{CStr, CString};

use anyhow::Result;
use scopeguard::guard;

use crate::ir::DType;
use crate::mlx::Array;
use crate::mlx::array::list::List;
use crate::mlx::array::raw::{narrow_all, raw_dtype, raw_shape};
use crate::mlx::array::size;
use crate::mlx::backend::stream;
use crate::mlx::runtime::counters;
use crate::sys::mlx::*;

/// Every Metal GPU runs threadgroups of this size, whatever registers the kernel takes.
pub const LANES: i64 = 256;

/// One launch. MLX writes the kernel's signature from the names, and makes each input row-major.
pub struct Dispatch<'a> {
    pub name: &'a CStr,
    pub body: &'a str,
    /// Each distinct set of these is compiled apart.
    pub constants: &'a [(&'a CStr, i32)],
    pub inputs: &'a [(&'a CStr, &'a Array)],
    pub outputs: &'a [(&'a CStr, DType, &'a [i64])],
    /// How many threadgroups there are along each axis. Each has [`LANES`] threads along the first.
    pub groups: [i64; 3],
}

impl Dispatch<'_> {
    pub fn launch(&self) -> Result<Vec<Array>> {
        let body = CString::new(self.body)?;
        let grid = narrow_all(&[self.groups[0] * LANES, self.groups[1], self.groups[2]])?;
        // SAFETY: each handle is freed once, by its guard, and the strings are C strings that MLX copies.
        let (kernel, config) = unsafe {
            let names = |mut names: Vec<*const _>| {
                guard(mlx_vector_string_new_data(names.as_mut_ptr(), names.len()), |list| {
                    mlx_vector_string_free(list);
                })
            };
            let inputs = names(self.inputs.iter().map(|input| input.0.as_ptr()).collect());
            let outputs = names(self.outputs.iter().map(|output| output.0.as_ptr()).collect());
            let name = self.name.as_ptr();
            let kernel =
                mlx_fast_metal_kernel_new(name, *inputs, *outputs, body.as_ptr(), c"".as_ptr(), true, false);
            (
                guard(kernel, |kernel| mlx_fast_metal_kernel_free(kernel)),
                guard(mlx_fast_metal_kernel_config_new(), |config| mlx_fast_metal_kernel_config_free(config)),
            )
        };
        call!(mlx_fast_metal_kernel_config_set_grid(*config, grid[0], grid[1], grid[2]))?;
        call!(mlx_fast_metal_kernel_config_set_thread_group(*config, LANES as i32, 1, 1))?;
        for (name, value) in self.constants {
            call!(mlx_fast_metal_kernel_config_add_template_arg_int(*config, name.as_ptr(), *value))?;
        }
        for (_, dtype, dims) in self.outputs {
            let dims = raw_shape(dims)?;
            let dtype = raw_dtype(*dtype);
            call!(mlx_fast_metal_kernel_config_add_output_arg(*config, dims.as_ptr(), dims.len(), dtype))?;
        }
        let inputs = List::new(self.inputs.iter().map(|input| input.1))?;
        let mut outputs = List::new([])?;
        let stream = stream::current()?;
        call!(mlx_fast_metal_kernel_apply(&mut outputs.0, *kernel, inputs.0, *config, stream))?;
        let outputs = List::arrays(outputs.0)?;
        counters::launches(1);
        for output in &outputs {
            size::fits_in_memory(output.nbytes())?;
            counters::allocates(output.nbytes());
        }
        Ok(outputs)
    }
}
