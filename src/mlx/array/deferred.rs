//! Arrays that MLX is told about only once something needs them.
//!
//! By then the run has let go of the values that nothing else reads, so a kernel can take over their work.

use std::any::Any;
use std::cell::{OnceCell, RefCell};
use std::mem;
use std::rc::Rc;

use anyhow::{Context, Result};

use super::raw::{ABSENT, raw_shape};
use super::recipe::{Deferred, Recipe};
use super::{Array, Handle, Inner, Lineage, size};
use crate::ir::{DType, shape};
use crate::mlx::runtime::{counters, memory, state};

#[allow(dead_code, reason = "only Linux's CPU kernels defer")]
impl Array {
    fn deferred(dims: &[i64], dtype: DType, deferred: Deferred) -> Result<Self> {
        raw_shape(dims)?;
        Ok(Self(Rc::new(Inner {
            handle: OnceCell::new(),
            deferred: RefCell::new(Some(deferred)),
            dtype,
            shape: dims.into(),
            scope: state::with(|state| state.scope),
            lineage: Lineage::default(),
        })))
    }

    pub(in crate::mlx) fn deferred_view(dims: &[i64], dtype: DType, recipe: impl Recipe) -> Result<Self> {
        Self::deferred(dims, dtype, Deferred { recipe: Box::new(recipe), counted: None })
    }

    /// The result of a kernel that may take over the work of the `absorbed` operands.
    pub(in crate::mlx) fn deferred_kernel(
        dims: &[i64],
        dtype: DType,
        absorbed: &[&Self],
        recipe: impl Recipe,
    ) -> Result<Self> {
        let bytes = shape::element_count(dims)?.saturating_mul(dtype.size());
        size::fits_in_memory(bytes)?;
        counters::launches(1);
        // Counting each link of a chain would have the run cut it apart. A limit cannot rest on a guess.
        let chained = absorbed.iter().filter(|operand| operand.shape() == dims && memory::limit().is_none());
        let counted = chained.filter_map(|operand| operand.take_counted_bytes()).max().unwrap_or_else(|| {
            counters::allocates(bytes);
            bytes
        });
        Self::deferred(dims, dtype, Deferred { recipe: Box::new(recipe), counted: Some(counted) })
    }

    fn take_counted_bytes(&self) -> Option<usize> {
        self.0.deferred.borrow_mut().as_mut()?.counted.as_mut().map(mem::take)
    }

    pub(in crate::mlx) fn is_unbuilt(&self) -> bool {
        self.0.handle.get().is_none()
    }

    /// Looks at the recipe, if it is still there and of this kind.
    pub(in crate::mlx) fn with_recipe<R: Recipe, T>(&self, look: impl FnOnce(&R) -> T) -> Option<T> {
        let deferred = self.0.deferred.borrow();
        let recipe: &dyn Any = &*deferred.as_ref()?.recipe;
        recipe.downcast_ref().map(look)
    }

    /// The recipe of an array that has no clones.
    pub(in crate::mlx) fn into_recipe<R: Recipe>(self) -> Option<R> {
        let recipe: Box<dyn Any> = Rc::into_inner(self.0)?.deferred.into_inner()?.recipe;
        recipe.downcast().ok().map(|recipe| *recipe)
    }

    /// After a failure the handle is null, which fails the call that it is given to.
    pub(super) fn build_deferred(&self) -> Handle {
        let build = || {
            let Deferred { recipe, counted } = self.0.deferred.take().context("the array has no recipe")?;
            counters::allocates(counted.map_or(0, |counted| self.nbytes().saturating_sub(counted)));
            let built = recipe.build(self.shape(), self.dtype())?;
            Rc::into_inner(built.0).and_then(|new| new.handle.into_inner()).context("the array is not new")
        };
        build().unwrap_or_else(|error| {
            log::error!("cannot build {self}: {error:#}");
            Handle(ABSENT)
        })
    }
}
