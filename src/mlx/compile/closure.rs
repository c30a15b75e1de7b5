//! MLX's compiled functions, with Rust code as their bodies.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::{mem, ptr};

use anyhow::{Context, Error, Result};

use crate::ir::panic_error;
use crate::mlx::Array;
use crate::mlx::array::list::List;
use crate::mlx::runtime::error::check;
use crate::mlx::runtime::state::{self, Scope};
use crate::sys::mlx::*;

type Body<'a> = &'a dyn Fn(Vec<Array>) -> Result<Vec<Array>>;

/// What a call leaves for MLX's callback, and the error that the callback leaves for it.
#[derive(Default)]
struct Exchange {
    body: Cell<Option<(Body<'static>, Scope)>>,
    error: Cell<Option<Error>>,
}

/// Dropping it also drops the graphs that MLX has kept for it.
pub struct Closure {
    handle: mlx_closure,
    exchange: Rc<Exchange>,
}

unsafe extern "C" fn run_body(
    results: *mut mlx_vector_array,
    placeholders: mlx_vector_array,
    exchange: *mut c_void,
) -> c_int {
    // SAFETY: MLX calls this only within `apply`, whose closure keeps the exchange alive.
    let exchange = unsafe { &*exchange.cast::<Exchange>() };
    let trace = || {
        let (body, scope) = exchange.body.get().context("no call is in progress")?;
        let build = || List::new(&body(List::arrays(placeholders)?)?);
        // MLX refuses a body that uses one of its call's inputs, which a shared scalar could be.
        let unshared = || state::replacing(|state| &mut state.scalars, None, build).0;
        let outputs = state::replacing(|state| &mut state.scope, scope, unshared).0?;
        call!(mlx_vector_array_set(results, outputs.0))
    };
    let outcome = catch_unwind(AssertUnwindSafe(trace)).unwrap_or_else(|panic| Err(panic_error(panic)));
    let status = c_int::from(outcome.is_err());
    exchange.error.set(outcome.err());
    status
}

impl Closure {
    /// A `shapeless` one is traced once for all shapes.
    pub fn compile(shapeless: bool) -> Result<Self> {
        let mut closure = Self { handle: mlx_closure { ctx: ptr::null_mut() }, exchange: Rc::default() };
        let payload = Rc::as_ptr(&closure.exchange).cast_mut().cast();
        // SAFETY: the compiled closure holds its own copy of the plain one, which is freed once.
        check(unsafe {
            let plain = mlx_closure_new_func_payload(Some(run_body), payload, None);
            // Through `mlx_closure`, MLX sees a function object, and gives it a cache of its own.
            let status = mlx_compile(&mut closure.handle, plain, shapeless);
            mlx_closure_free(plain);
            status
        })?;
        Ok(closure)
    }

    /// The results for `inputs`. If MLX has no graph for them, `body` builds one in `scope`.
    pub fn apply<'a>(
        &self,
        inputs: impl IntoIterator<Item = &'a Array>,
        scope: Scope,
        body: Body,
    ) -> Result<Vec<Array>> {
        let inputs = List::new(inputs)?;
        let mut outputs = List::new([])?;
        // SAFETY: only the lifetime changes. The body is taken out again below, and the call cannot unwind.
        let body = unsafe { mem::transmute::<Body, Body<'static>>(body) };
        let outer = self.exchange.body.replace(Some((body, scope)));
        let outcome = call!(mlx_closure_apply(&mut outputs.0, self.handle, inputs.0));
        self.exchange.body.set(outer);
        if let Some(error) = self.exchange.error.take() {
            return Err(error);
        }
        outcome?;
        List::arrays(outputs.0)
    }
}

impl Drop for Closure {
    fn drop(&mut self) {
        // SAFETY: the handle is ours alone, and may be null.
        unsafe { mlx_closure_free(self.handle) };
    }
}
