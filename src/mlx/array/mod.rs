//! A lazy MLX array, and the macros that every other file here builds them with.

use std::cell::{OnceCell, RefCell};
use std::fmt;
use std::rc::{Rc, Weak};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use self::raw::{ABSENT, from_raw_dtype, narrow};
use self::recipe::Deferred;
use crate::ir::{DType, Number, Shape, Tensor, shape};
use crate::mlx::backend::{quirks, stream};
use crate::mlx::io::kv_cache::{CacheUsage, KvCache};
use crate::mlx::runtime::counters;
use crate::mlx::runtime::state::{self, Scope};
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
        $crate::mlx::runtime::counters::expanding(|| view!($function($($argument),*)))
            .and_then($crate::mlx::Array::launched)
    };
}

// These come after the macros, which they use.
mod deferred;
pub(super) mod guard;
pub(super) mod layout;
pub(super) mod list;
pub(super) mod raw;
pub(super) mod recipe;
pub(super) mod size;

/// A long loop could otherwise keep one for each iteration.
const MOST_KEPT_SCALARS: usize = 64;

/// MLX overwrites or frees an array's bytes once no clone and no pending operation refers to them.
#[derive(Clone)]
pub struct Array(Rc<Inner>);

/// It keeps no array alive.
pub(in crate::mlx) struct WeakArray(Weak<Inner>);

impl WeakArray {
    pub fn upgrade(&self) -> Option<Array> {
        self.0.upgrade().map(Array)
    }
}

struct Inner {
    /// A deferred array gets one when it is first needed.
    handle: OnceCell<Handle>,
    deferred: RefCell<Option<Deferred>>,
    dtype: DType,
    shape: Shape,
    scope: Scope,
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
    /// How updates reach the caller's buffer, if this is a key-value cache that lives there.
    pub kv_cache: Option<KvCache>,
    /// Where a reader of this key-value cache says how much of it is in use.
    pub cache_usage: Option<CacheUsage>,
    /// The elements fill a buffer in row-major order. An elementwise result may not: it can take over
    /// its operand's strides, and its place within a buffer.
    pub fills_buffer: bool,
    /// It is a slice or a broadcast, so that merging its axes may take a copy.
    pub is_strided: bool,
    /// It is a slice, which MLX copies to make it contiguous even if it has no gaps.
    pub is_part_of_buffer: bool,
    /// In a compiled graph, a number for this array and for each that MLX could fuse into its kernel.
    pub fused_arrays: OnceCell<Vec<u64>>,
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: the handle is ours alone, and may be null.
        unsafe { mlx_array_free(self.0) };
    }
}

impl Array {
    /// Takes the handle that `make` writes.
    pub(in crate::mlx) fn build(make: impl FnOnce(*mut mlx_array, mlx_stream) -> Result<()>) -> Result<Self> {
        let mut handle = Handle(ABSENT);
        make(&mut handle.0, stream::current()?)?;
        ensure!(!handle.0.ctx.is_null(), "MLX returned no array");
        // SAFETY: the handle is live.
        let dtype =
            from_raw_dtype(unsafe { mlx_array_dtype(handle.0) }).context("MLX returned a complex array")?;
        // SAFETY: the handle is live, and its shape has `ndim` entries.
        let shape: Shape = unsafe {
            let dims = mlx_array_shape(handle.0);
            (0..mlx_array_ndim(handle.0)).map(|at| i64::from(*dims.add(at))).collect()
        };
        ensure!(
            dtype != DType::F64 || !quirks::NO_FLOAT64.is_present(),
            "{dtype} is not supported on the GPU"
        );
        size::countable(&shape)?;
        let scope = state::with(|state| state.scope);
        Ok(Self(Rc::new(Inner {
            handle: handle.into(),
            deferred: RefCell::default(),
            dtype,
            shape,
            scope,
            lineage: Lineage::default(),
        })))
    }

    /// Accounts for an array that a kernel will compute.
    pub(in crate::mlx) fn launched(self) -> Result<Self> {
        size::fits_in_memory(self.nbytes())?;
        counters::launches(1);
        counters::allocates(self.nbytes());
        Ok(self)
    }

    /// Records what is known of an array that was just built.
    pub(in crate::mlx) fn with_lineage(mut self, record: impl FnOnce(&mut Lineage)) -> Self {
        record(&mut Rc::get_mut(&mut self.0).expect("a new array has no clones").lineage);
        self
    }

    /// Whether [`Self::with_lineage`] may still record something.
    pub(in crate::mlx) fn is_unshared(&self) -> bool {
        Rc::strong_count(&self.0) == 1
    }

    pub(in crate::mlx) fn downgrade(&self) -> WeakArray {
        WeakArray(Rc::downgrade(&self.0))
    }

    pub(in crate::mlx) fn lineage(&self) -> &Lineage {
        &self.0.lineage
    }

    /// Lets a new array that refers to none of the caller's memory be kept for later runs.
    pub(in crate::mlx) fn usable_anywhere(mut self) -> Self {
        Rc::get_mut(&mut self.0).expect("a new array has no clones").scope = Scope::ANYWHERE;
        self
    }

    /// Panics if the array has outlived the run that built it, whose memory it may refer to.
    pub(in crate::mlx) fn assert_in_scope(&self) {
        let scope = self.0.scope;
        assert!(
            scope == Scope::ANYWHERE || scope == state::with(|state| state.scope),
            "an array was used outside the run that built it"
        );
    }

    pub(in crate::mlx) fn raw(&self) -> mlx_array {
        self.assert_in_scope();
        self.0.handle.get_or_init(|| self.build_deferred()).0
    }

    /// Whether one is a clone of the other.
    pub fn is_same(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.0, &other.0)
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

    pub fn can_hold(dtype: DType) -> bool {
        state::device().supports(dtype)
    }

    /// The float type that loses least on this device, for integer work that MLX does only in floats.
    pub fn widest_float() -> DType {
        if quirks::NO_FLOAT64.is_present() { DType::F32 } else { DType::F64 }
    }

    pub fn scalar(dtype: DType, value: impl Into<Number>) -> Result<Self> {
        let tensor = Tensor::scalar(dtype, value);
        if let Some(kept) = state::with(|state| state.scalars.as_ref()?.get(&tensor).cloned()) {
            return Ok(kept);
        }
        let scalar = Self::from_tensor(&tensor)?;
        state::with(|state| {
            if let Some(scalars) = state.scalars.as_mut().filter(|scalars| scalars.len() < MOST_KEPT_SCALARS)
            {
                scalars.insert(tensor, scalar.clone());
            }
        });
        Ok(scalar)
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
