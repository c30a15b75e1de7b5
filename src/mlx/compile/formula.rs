//! Elementwise formulas that a GPU runs as one kernel.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::{c_int, c_void};
use std::panic::catch_unwind;

use anyhow::{Context, Result};

use crate::mlx::array::List;
use crate::mlx::backend::quirks;
use crate::mlx::compile::graph;
use crate::mlx::runtime::counters;
use crate::mlx::runtime::error::check;
use crate::mlx::{Array, Device};
use crate::sys::mlx::*;

/// Elementwise arithmetic alone: it is traced once for all shapes, so it may not look at them.
type Formula = fn(&[Array]) -> Result<Array>;

thread_local! {
    static COMPILED: RefCell<HashMap<(usize, Device), mlx_closure>> = RefCell::default();
}

unsafe extern "C" fn trace(
    result: *mut mlx_vector_array,
    inputs: mlx_vector_array,
    formula: *mut c_void,
) -> c_int {
    // SAFETY: `compile` passes a `Formula` as the payload.
    let formula = unsafe { std::mem::transmute::<*mut c_void, Formula>(formula) };
    let traced = catch_unwind(|| {
        let output = counters::uncounted(|| formula(&List::arrays(inputs)?))?;
        call!(mlx_vector_array_set_value(result, output.raw()))
    });
    c_int::from(!matches!(traced, Ok(Ok(()))))
}

/// The closure is kept for the life of the process; there is one for each formula in the source.
fn compile(formula: Formula) -> Result<mlx_closure> {
    let mut compiled = mlx_closure { ctx: std::ptr::null_mut() };
    // SAFETY: the compiled closure holds its own copy of the plain one, which is freed once.
    check(unsafe {
        let plain = mlx_closure_new_func_payload(Some(trace), formula as *mut c_void, None);
        let status = mlx_compile(&mut compiled, plain, true);
        mlx_closure_free(plain);
        status
    })?;
    Ok(compiled)
}

pub fn fused<const N: usize>(operands: [&Array; N], formula: Formula) -> Result<Array> {
    Array::in_memory_order(operands, |operands| {
        let key = (formula as usize, Device::current());
        // A trace is fused as a whole.
        if quirks::NO_FUSION.is_present()
            || graph::is_tracing()
            || operands.iter().any(|operand| operand.size() == 0)
        {
            return formula(&operands.map(Array::clone));
        }
        if quirks::UNFUSED_REPLAY.is_present() && operands.iter().any(|operand| operand.nbytes() > 1 << 20) {
            return counters::as_one_kernel(|| formula(&operands.map(Array::clone)));
        }
        let compiled =
            COMPILED.with_borrow(|known| known.get(&key).copied()).map_or_else(|| compile(formula), Ok)?;
        COMPILED.with_borrow_mut(|known| known.insert(key, compiled));
        let (inputs, mut outputs) = (List::new(operands)?, List::new([])?);
        call!(mlx_closure_apply(&mut outputs.0, compiled, inputs.0))?;
        List::arrays(outputs.0)?.pop().context("the formula gave no result")?.launched()
    })
}

/// `formula!(|x, alpha| ...)` computes the body from the variables of those names, as one
/// [`fused`](crate::mlx::fused) kernel in at least float32, and gives the result the type of the first.
/// The others may be arrays or float32 numbers.
macro_rules! formula {
    (|$first:ident $(, $other:ident)*| $body:expr) => {
        $crate::mlx::fused(
            [$first $(, &$crate::mlx::IntoArray::into_array($other, $crate::ir::DType::F32)?)*],
            |operands| {
                let wide = operands.iter().map($crate::mlx::Array::widen).collect::<anyhow::Result<Vec<_>>>()?;
                let [$first $(, $other)*] = wide.as_slice() else { unreachable!("one operand for each name") };
                $body?.cast(operands[0].dtype())
            },
        )
    };
}

pub(crate) use formula;
