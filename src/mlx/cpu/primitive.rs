//! Runs a Rust closure as a lazy MLX operation on the CPU.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::slice;

use anyhow::Result;

use crate::ir::{DType, shape};
use crate::mlx::Array;
use crate::mlx::array::{List, raw_dtype, raw_shape};
use crate::sys::mlx::*;

/// A type for which every bit pattern is a value.
pub trait Plain: Copy {}
impl Plain for u8 {}
impl Plain for f32 {}
impl Plain for f64 {}

/// An operand's row-major bytes.
pub struct Input<'a>(&'a [u8]);

/// The result's bytes, all of which the kernel must write.
pub struct Output<'a>(&'a mut [MaybeUninit<u8>]);

impl<'a> Input<'a> {
    pub fn elements<T: Plain>(&self) -> &'a [T] {
        // SAFETY: any bytes make a `Plain` value.
        let (head, elements, _) = unsafe { self.0.align_to() };
        assert!(head.is_empty(), "a misaligned operand");
        elements
    }
}

impl<'a> Output<'a> {
    pub fn elements<T: Plain>(self) -> &'a mut [MaybeUninit<T>] {
        // SAFETY: `MaybeUninit` allows any bytes.
        let (head, elements, _) = unsafe { self.0.align_to_mut() };
        assert!(head.is_empty(), "a misaligned result");
        elements
    }
}

struct State<F> {
    kernel: F,
    input_bytes: Vec<usize>,
    output_bytes: usize,
}

unsafe extern "C" fn run<F: Fn(&[Input], Output)>(
    state: *const c_void,
    data: *const *const c_void,
    output: *mut c_void,
) -> bool {
    // SAFETY: the shim passes back the state that `on_cpu` gave it, with a row-major buffer for each
    // operand and a fresh one for the result. MLX keeps them alive until this returns.
    let (state, inputs, output) = unsafe {
        let state = &*state.cast::<State<F>>();
        let input = |(index, &bytes): (usize, &usize)| match bytes {
            0 => Input(&[]),
            _ => Input(slice::from_raw_parts((*data.add(index)).cast(), bytes)),
        };
        let inputs: Vec<_> = state.input_bytes.iter().enumerate().map(input).collect();
        (state, inputs, Output(slice::from_raw_parts_mut(output.cast(), state.output_bytes)))
    };
    catch_unwind(AssertUnwindSafe(|| (state.kernel)(&inputs, output))).is_ok()
}

unsafe extern "C" fn release<F>(state: *mut c_void) {
    // SAFETY: the shim calls this once, with the box that `on_cpu` gave it.
    drop(unsafe { Box::from_raw(state.cast::<State<F>>()) });
}

impl Array {
    /// An array that `kernel` computes from `inputs` when it is evaluated.
    pub(in crate::mlx) fn on_cpu<F>(inputs: &[&Self], dims: &[i64], dtype: DType, kernel: F) -> Result<Self>
    where
        F: Fn(&[Input], Output) + Send + Sync + 'static,
    {
        let (raw, list) = (raw_shape(dims)?, List::new(inputs.iter().copied())?);
        let output_bytes = shape::element_count(dims)? * dtype.size();
        if output_bytes == 0 {
            return Self::full(dims, dtype, 0);
        }
        let state = Box::new(State {
            kernel,
            input_bytes: inputs.iter().map(|input| input.nbytes()).collect(),
            output_bytes,
        });
        kernel!(ort_mlx_cpu_kernel(
            list.0,
            raw.as_ptr(),
            raw.len(),
            raw_dtype(dtype),
            Some(run::<F>),
            Box::into_raw(state).cast(),
            Some(release::<F>)
        ))
    }
}
