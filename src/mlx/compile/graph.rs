//! Graphs that are built once on placeholders and then replayed, with elementwise work fused on a GPU.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;

use anyhow::{Result, ensure};

use crate::ir::Shape;
use crate::mlx::array::List;
use crate::mlx::array::guard;
use crate::mlx::runtime::counters;
use crate::mlx::runtime::error::check;
use crate::mlx::{Array, without_evaluating};
use crate::sys::mlx::*;

/// What building did besides adding to the graph, none of which a replay would do again.
#[derive(Clone, Copy, Default)]
pub struct Effects {
    /// It evaluated something, or drew a random key.
    pub unrepeatable: bool,
    /// It looked at elements that the host supplied.
    pub peeked: bool,
    /// Bytes that the host supplied, which a trace would keep.
    pub supplied_bytes: usize,
}

type Body<'a> = &'a mut dyn FnMut(Vec<Array>) -> Result<Vec<Array>>;

thread_local! {
    static EFFECTS: Cell<Effects> = Cell::default();
    static TRACING: Cell<bool> = const { Cell::new(false) };
    /// Points to the [`Body`] that MLX is about to ask for.
    static BODY: Cell<*mut c_void> = const { Cell::new(ptr::null_mut()) };
}

/// The effects since the last call.
pub fn take_effects() -> Effects {
    EFFECTS.take()
}

pub(in crate::mlx) fn is_tracing() -> bool {
    TRACING.get()
}

pub(in crate::mlx) fn note(record: impl FnOnce(&mut Effects)) {
    let mut effects = EFFECTS.get();
    record(&mut effects);
    EFFECTS.set(effects);
}

unsafe extern "C" fn run_body(results: *mut mlx_vector_array, placeholders: mlx_vector_array) -> c_int {
    // SAFETY: `Trace::new` points it at its own `Body` for the length of the call that leads here.
    let Some(body) = (unsafe { BODY.replace(ptr::null_mut()).cast::<Body>().as_mut() }) else { return 1 };
    let traced = catch_unwind(AssertUnwindSafe(|| {
        let outputs = List::new(&body(List::arrays(placeholders)?)?)?;
        call!(mlx_vector_array_set(results, outputs.0))
    }));
    c_int::from(!matches!(traced, Ok(Ok(()))))
}

/// A graph for inputs of fixed shapes and types. Like an array, it stays on MLX's thread, whose
/// compile cache it leaves when it is dropped.
pub struct Trace(mlx_closure);

impl Trace {
    /// Runs `body` on placeholders for `inputs`, whose elements it cannot see. Other arrays that it
    /// uses are shared with the trace, not copied.
    pub fn new(inputs: &[Array], mut body: Body) -> Result<Self> {
        let mut trace = Self(mlx_closure { ctx: ptr::null_mut() });
        // SAFETY: the compiled closure holds its own copy of the plain one, which is freed once.
        check(unsafe {
            let plain = mlx_closure_new_func(Some(run_body));
            // Through `mlx_closure`, MLX sees a function object, and gives it a cache of its own.
            let status = mlx_compile(&mut trace.0, plain, false);
            mlx_closure_free(plain);
            status
        })?;
        counters::RETRACES.add(1);
        take_effects();
        BODY.set(ptr::from_mut(&mut body).cast());
        TRACING.set(true);
        let traced = counters::unallocated(|| without_evaluating(|| trace.replay(inputs, 0, 0)));
        TRACING.set(false);
        BODY.set(ptr::null_mut());
        ensure!(!take_effects().unrepeatable, "it differs from run to run");
        traced.map(|_| trace)
    }

    /// The results for these inputs of a body that launches `kernels` and allocates `bytes`.
    /// Fails where MLX keeps no traces, such as under `MLX_DISABLE_COMPILE`.
    pub fn replay(&self, inputs: &[Array], kernels: u64, bytes: u64) -> Result<Vec<Array>> {
        guard::fits_in_memory(bytes as usize)?;
        let (inputs, mut outputs) = (List::new(inputs)?, List::new([])?);
        call!(mlx_closure_apply(&mut outputs.0, self.0, inputs.0))?;
        counters::KERNELS.add(kernels as usize);
        List::arrays(outputs.0)
    }
}

impl Drop for Trace {
    fn drop(&mut self) {
        // SAFETY: the handle is ours alone, and may be null.
        unsafe { mlx_closure_free(self.0) };
    }
}

/// What a trace's placeholders and results lack, and its user has to carry across.
impl Array {
    /// The array in the order of its memory, and the order of that one's axes that gives this one.
    pub fn untransposed(&self) -> (&Self, Option<&Shape>) {
        self.lineage().transpose_of.as_ref().map_or((self, None), |(source, order)| (source, Some(order)))
    }

    pub fn is_cache(&self) -> bool {
        self.lineage().cache.is_some()
    }

    /// Whether guards can check the elements on the host.
    pub fn is_visible_to_host(&self) -> bool {
        self.size() > 0 && (self.is_on_host() || self.lineage().drawn_from.is_some())
    }

    pub fn is_same(&self, other: &Self) -> bool {
        self.raw().ctx == other.raw().ctx
    }
}
