//! Elementwise formulas that a GPU runs as one kernel.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use anyhow::{Context, Result};

use super::closure::Closure;
use crate::mlx::backend::quirks;
use crate::mlx::runtime::counters;
use crate::mlx::runtime::state::{self, Scope};
use crate::mlx::{Array, Device};

/// It is traced once for all shapes, so it may do elementwise arithmetic alone, and may not look at them.
type Formula = fn(&[Array]) -> Result<Array>;

/// Past this size, a replay that nothing fuses takes too many buffers to stand for one kernel.
const MOST_UNFUSED_BYTES: usize = 1 << 20;

thread_local! {
    /// Each formula in the source is compiled once for each device, and kept for the life of the process.
    static COMPILED: RefCell<HashMap<(usize, Device), Rc<Closure>>> = RefCell::default();
}

fn compiled(formula: Formula) -> Result<Rc<Closure>> {
    let key = (formula as usize, state::device());
    if let Some(closure) = COMPILED.with_borrow(|known| known.get(&key).cloned()) {
        return Ok(closure);
    }
    let closure = Rc::new(Closure::compile(true)?);
    COMPILED.with_borrow_mut(|known| known.insert(key, Rc::clone(&closure)));
    Ok(closure)
}

pub fn fused<const N: usize>(operands: [&Array; N], formula: Formula) -> Result<Array> {
    Array::in_memory_order(operands, |operands| {
        let step_by_step = || formula(&operands.map(Array::clone));
        // A graph that is being compiled is fused as a whole.
        let is_compiling = state::with(|state| state.is_compiling);
        if quirks::NO_FUSION.is_present() || is_compiling || operands.iter().any(|one| one.size() == 0) {
            return step_by_step();
        }
        if quirks::UNFUSED_REPLAY.is_present() && operands.iter().any(|one| one.nbytes() > MOST_UNFUSED_BYTES)
        {
            return counters::as_one_kernel(step_by_step);
        }
        // The body runs only the first time, on placeholders, so it is neither work nor memory.
        let body = |placeholders: Vec<Array>| {
            Ok(vec![counters::unallocated(|| counters::uncounted(|| formula(&placeholders)))?])
        };
        let mut results = compiled(formula)?.apply(operands, Scope::ANYWHERE, &body)?;
        results.pop().context("the formula gave no result")?.launched()
    })
}

/// `formula!(|x, alpha| ...)` computes the body from the variables of those names, as one
/// [`fused`] kernel in at least float32, and gives the result the type of the first.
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
