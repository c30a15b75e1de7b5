//! Runs a Rust closure as a lazy MLX operation on the CPU.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::slice;

use anyhow::Result;
use itertools::Itertools;
use smallvec::SmallVec;

use crate::ir::{DType, Shape, shape};
use crate::mlx::Array;
use crate::mlx::array::list::List;
use crate::mlx::array::raw::{raw_dtype, raw_shape};
use crate::sys::mlx::*;

/// A type for which every bit pattern is a value.
pub trait Plain: Copy + Default + Send + Sync {}
impl Plain for u8 {}
impl Plain for i8 {}
impl Plain for u16 {}
impl Plain for i32 {}
impl Plain for i64 {}
impl Plain for half::f16 {}
impl Plain for f32 {}
impl Plain for f64 {}

/// Where a kernel's result goes.
#[derive(Clone, Copy, PartialEq)]
#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
pub(super) enum Buffer {
    Fresh,
    /// Over a row-major operand of its shape and type, if nothing else needs that. The operand then
    /// has no bytes of its own, and the kernel finds its elements in the result.
    Reused,
}

/// An operand. `origin`, the place of its first element, and `strides` count elements.
#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
pub struct Input<'a> {
    bytes: &'a [u8],
    pub(super) origin: usize,
    pub(super) dims: &'a [i64],
    pub(super) strides: &'a [i64],
}

/// The result's bytes, all of which the kernel must write.
pub struct Output<'a>(&'a mut [MaybeUninit<u8>]);

impl<'a> Input<'a> {
    pub fn elements<T: Plain>(&self) -> &'a [T] {
        // SAFETY: any bytes make a `Plain` value.
        let (head, elements, _) = unsafe { self.bytes.align_to() };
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

type Kernel = Box<dyn Fn(&[Input], Output) + Send + Sync>;

struct State {
    kernel: Kernel,
    operands: Vec<(Shape, DType)>,
    output_bytes: usize,
}

unsafe extern "C" fn run(
    state: *const c_void,
    operands: *const ort_mlx_operand,
    output: *mut c_void,
) -> bool {
    // SAFETY: the shim passes back the state that `on_cpu_strided` gave it.
    let state = unsafe { &*state.cast::<State>() };
    let input = |(index, (dims, dtype)): (usize, &'static (Shape, DType))| {
        // SAFETY: there is an entry for each operand, with a stride for each axis.
        let (data, strides) = unsafe {
            let operand = &*operands.add(index);
            (operand.data.cast::<u8>(), slice::from_raw_parts(operand.strides, dims.len()))
        };
        if dims.contains(&0) || data == output.cast() {
            return Input { bytes: &[], origin: 0, dims, strides };
        }
        let reaches = dims.iter().zip(strides).map(|(dim, stride)| (dim - 1) * stride);
        let origin = -reaches.clone().filter(|&reach| reach < 0).sum::<i64>() as usize;
        let span = reaches.map(i64::abs).sum::<i64>() as usize + 1;
        // SAFETY: this runs from the operand's lowest element to its highest, which MLX keeps alive
        // until the kernel returns.
        let bytes = unsafe { slice::from_raw_parts(data.sub(origin * dtype.size()), span * dtype.size()) };
        Input { bytes, origin, dims, strides }
    };
    let inputs: SmallVec<[_; 4]> = state.operands.iter().enumerate().map(input).collect();
    // SAFETY: the result's buffer has this size, and no input above refers to it.
    let output = Output(unsafe { slice::from_raw_parts_mut(output.cast(), state.output_bytes) });
    #[cfg(target_os = "linux")]
    super::linux::threads::join_pool();
    catch_unwind(AssertUnwindSafe(|| (state.kernel)(&inputs, output))).is_ok()
}

unsafe extern "C" fn release(state: *mut c_void) {
    // SAFETY: the shim calls this once, with the box that `on_cpu_strided` gave it.
    drop(unsafe { Box::from_raw(state.cast::<State>()) });
}

impl Array {
    /// An array that `kernel` computes from row-major `inputs` when it is evaluated.
    pub(in crate::mlx) fn on_cpu<F>(inputs: &[&Self], dims: &[i64], dtype: DType, kernel: F) -> Result<Self>
    where
        F: Fn(&[Input], Output) + Send + Sync + 'static,
    {
        let row_major: Vec<_> =
            inputs.iter().map(|input| view!(mlx_contiguous(input.raw(), false))).try_collect()?;
        Self::on_cpu_strided(&row_major.iter().collect_vec(), dims, dtype, Buffer::Fresh, kernel)
    }

    /// Like [`Self::on_cpu`], with the inputs laid out as they happen to be.
    pub(super) fn on_cpu_strided<F>(
        inputs: &[&Self],
        dims: &[i64],
        dtype: DType,
        buffer: Buffer,
        kernel: F,
    ) -> Result<Self>
    where
        F: Fn(&[Input], Output) + Send + Sync + 'static,
    {
        if dims.contains(&0) {
            return Self::full(dims, dtype, 0);
        }
        Self::on_cpu_uncounted(inputs, dims, dtype, buffer, Box::new(kernel))?.launched()
    }

    /// Likewise, for a result that is not empty and has been accounted for.
    pub(super) fn on_cpu_uncounted(
        inputs: &[&Self],
        dims: &[i64],
        dtype: DType,
        buffer: Buffer,
        kernel: Kernel,
    ) -> Result<Self> {
        let raw = raw_shape(dims)?;
        let list = List::new(inputs.iter().copied())?;
        let output_bytes = shape::element_count(dims)? * dtype.size();
        let operands = inputs.iter().map(|input| (input.shape().into(), input.dtype())).collect();
        view!(ort_mlx_cpu_kernel(
            list.0,
            raw.as_ptr(),
            raw.len(),
            raw_dtype(dtype),
            buffer != Buffer::Fresh,
            Some(run),
            Box::into_raw(Box::new(State { kernel, operands, output_bytes })).cast(),
            Some(release)
        ))
    }
}
