//! A lazy MLX array, and the macros that every other file here builds them with.

use std::cell::{Cell, OnceCell};
use std::ffi::c_int;
use std::fmt;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use smallvec::SmallVec;

use crate::ir::{DType, Number, Shape, Tensor, shape};
use crate::mlx::Device;
use crate::mlx::backend::device;
use crate::mlx::backend::quirks;
use crate::mlx::runtime::counters;
use crate::mlx::runtime::error::check;
use crate::sys::mlx::*;

/// Calls an mlx-c function that returns a status.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        // SAFETY: callers pass live handles, and pointers that are valid for the lengths beside them.
        $crate::mlx::runtime::error::check(unsafe { $function($($argument),*) })
    };
}

/// Calls an mlx-c operation that shares its operand's bytes, leaving out the result and the stream.
macro_rules! view {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::mlx::Array::build(|result, stream| call!($function(result, $($argument,)* stream)))
    };
}

/// Like `view!`, for an operation that computes new elements.
macro_rules! kernel {
    ($($call:tt)*) => {
        view!($($call)*).and_then($crate::mlx::Array::launched)
    };
}

/// Like `kernel!`, for the calls that only a GPU has a kernel for.
macro_rules! fast {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::mlx::Array::build(|result, stream| $crate::mlx::runtime::counters::expanding(|| call!($function(result, $($argument,)* stream))))
            .and_then($crate::mlx::Array::launched)
    };
}

// These come after the macros, which they use.
pub(super) mod guard;
pub(super) mod layout;

pub(in crate::mlx) type Ints = SmallVec<[c_int; 6]>;

/// A null handle, which mlx-c reads as an operand left out.
pub(in crate::mlx) const ABSENT: mlx_array = mlx_array { ctx: std::ptr::null_mut() };

/// MLX overwrites or frees an array's bytes once no clone and no pending operation refers to them.
#[derive(Clone)]
pub struct Array(Rc<Inner>);

struct Inner {
    handle: Handle,
    dtype: DType,
    shape: Shape,
    lineage: Lineage,
}

struct Handle(mlx_array);

/// What is known of an array's bytes without evaluating it.
#[derive(Default)]
pub(in crate::mlx) struct Lineage {
    /// The row-major bytes, if the host supplied them.
    pub host_bytes: Option<*const u8>,
    /// Keeps `host_bytes` alive where they are not the device's buffer.
    pub host_copy: Option<Arc<Vec<u8>>>,
    /// An integer array from the host that has all our elements, so guards can check them there.
    pub drawn_from: Option<Array>,
    /// The least and greatest integer in `host_bytes`, so that a constant is read only once.
    pub extremes: OnceCell<Option<(i128, i128)>>,
    /// An array and the order of its axes that gives this one.
    pub transpose_of: Option<(Array, Shape)>,
    /// How updates reach the caller's buffer, if this is a cache that lives there.
    pub cache: Option<crate::mlx::io::kv_cache::Cache>,
    /// The elements fill a buffer in row-major order. An elementwise result may not: it can take over
    /// its operand's strides, and its place within a buffer.
    pub fills_buffer: bool,
    /// In a trace, at most how many arrays MLX could fuse into this one's kernel.
    pub fused_arrays: Cell<usize>,
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: the handle is ours alone, and may be null.
        unsafe { mlx_array_free(self.0) };
    }
}

const DTYPES: [(DType, mlx_dtype); 13] = [
    (DType::F32, MLX_FLOAT32),
    (DType::F16, MLX_FLOAT16),
    (DType::I64, MLX_INT64),
    (DType::I32, MLX_INT32),
    (DType::Bool, MLX_BOOL),
    (DType::BF16, MLX_BFLOAT16),
    (DType::F64, MLX_FLOAT64),
    (DType::U8, MLX_UINT8),
    (DType::I8, MLX_INT8),
    (DType::U16, MLX_UINT16),
    (DType::I16, MLX_INT16),
    (DType::U32, MLX_UINT32),
    (DType::U64, MLX_UINT64),
];

impl Device {
    pub fn supports(self, dtype: DType) -> bool {
        dtype != DType::F64 || !quirks::NO_FLOAT64.affects(self)
    }
}

pub(in crate::mlx) fn raw_dtype(dtype: DType) -> mlx_dtype {
    DTYPES.iter().find(|(ours, _)| *ours == dtype.carrier()).expect("every carrier is an MLX type").1
}

/// MLX's dimensions and axes have 32 bits.
pub(in crate::mlx) fn narrow(value: i64) -> Result<c_int> {
    value.try_into().ok().with_context(|| format!("{value} is past MLX's limit of 2^31 - 1 for a dimension"))
}

pub(in crate::mlx) fn narrow_all(values: &[i64]) -> Result<Ints> {
    values.iter().map(|&value| narrow(value)).collect()
}

pub(in crate::mlx) fn raw_shape(dims: &[i64]) -> Result<Ints> {
    let raw = narrow_all(dims)?;
    guard::countable(dims)?;
    Ok(raw)
}

impl Array {
    /// Takes the handle that `make` writes.
    pub(in crate::mlx) fn build(make: impl FnOnce(*mut mlx_array, mlx_stream) -> Result<()>) -> Result<Self> {
        let mut handle = Handle(ABSENT);
        make(&mut handle.0, device::stream()?)?;
        ensure!(!handle.0.ctx.is_null(), "MLX returned no array");
        // SAFETY: the handle is live, and its shape has `ndim` entries.
        let (raw, shape): (_, Shape) = unsafe {
            let dims = mlx_array_shape(handle.0);
            (
                mlx_array_dtype(handle.0),
                (0..mlx_array_ndim(handle.0)).map(|at| i64::from(*dims.add(at))).collect(),
            )
        };
        let Some(&(dtype, _)) = DTYPES.iter().find(|(_, theirs)| *theirs == raw) else {
            bail!("MLX returned a complex array");
        };
        ensure!(
            dtype != DType::F64 || !quirks::NO_FLOAT64.is_present(),
            "{dtype} is not supported on the GPU"
        );
        guard::countable(&shape)?;
        Ok(Self(Rc::new(Inner { handle, dtype, shape, lineage: Lineage::default() })))
    }

    /// Accounts for an array that a kernel will compute.
    pub(in crate::mlx) fn launched(self) -> Result<Self> {
        guard::fits_in_memory(self.nbytes())?;
        counters::KERNELS.add(1);
        counters::allocates(self.nbytes());
        Ok(self)
    }

    /// Records what is known of an array that was just built.
    pub(in crate::mlx) fn with_lineage(mut self, record: impl FnOnce(&mut Lineage)) -> Self {
        record(&mut Rc::get_mut(&mut self.0).expect("a new array has no clones").lineage);
        self
    }

    pub(in crate::mlx) fn lineage(&self) -> &Lineage {
        &self.0.lineage
    }

    pub(in crate::mlx) fn raw(&self) -> mlx_array {
        self.0.handle.0
    }

    pub fn dtype(&self) -> DType {
        self.0.dtype
    }

    pub fn shape(&self) -> &[i64] {
        &self.0.shape
    }

    pub fn rank(&self) -> usize {
        self.0.shape.len()
    }

    pub fn size(&self) -> usize {
        self.0.shape.iter().fold(1usize, |size, &dim| size.wrapping_mul(dim as usize))
    }

    pub fn nbytes(&self) -> usize {
        self.size() * self.dtype().size()
    }

    /// The index of an axis; negative ones count from the end, here and in every other method.
    pub fn axis(&self, axis: i64) -> Result<usize> {
        shape::axis(axis, self.rank())
    }

    pub fn dim(&self, axis: i64) -> Result<i64> {
        Ok(self.shape()[self.axis(axis)?])
    }

    /// The dimensions of an array that must have exactly `N`.
    pub fn dims<const N: usize>(&self) -> Result<[i64; N]> {
        self.shape().try_into().ok().with_context(|| format!("expected {N} dimensions, got {self}"))
    }

    /// The float type that loses least on this device, for integer work that MLX does only in floats.
    pub fn widest_float() -> DType {
        if quirks::NO_FLOAT64.is_present() { DType::F32 } else { DType::F64 }
    }

    pub fn scalar(dtype: DType, value: impl Into<Number>) -> Result<Self> {
        Self::from_tensor(&Tensor::scalar(dtype, value))
    }

    /// One value seen at every index, which takes no memory.
    pub fn full(shape: &[i64], dtype: DType, value: impl Into<Number>) -> Result<Self> {
        Self::scalar(dtype, value)?.broadcast_to(shape)
    }

    /// `0, 1, ... count - 1`.
    pub fn iota(count: i64, dtype: DType) -> Result<Self> {
        kernel!(mlx_arange(0.0, narrow(count)?.into(), 1.0, MLX_INT32))?.cast(dtype)
    }
}

impl fmt::Display for Array {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype(), self.shape())
    }
}

/// An array, or a number that takes the type of the array it is combined with.
pub trait IntoArray {
    fn into_array(self, dtype: DType) -> Result<Array>;
}

impl IntoArray for &Array {
    fn into_array(self, _: DType) -> Result<Array> {
        Ok(self.clone())
    }
}

impl IntoArray for Array {
    fn into_array(self, _: DType) -> Result<Array> {
        Ok(self)
    }
}

impl<T: Into<Number>> IntoArray for T {
    fn into_array(self, dtype: DType) -> Result<Array> {
        Array::scalar(dtype, self)
    }
}

/// mlx-c's list of arrays.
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
