//! The states after each of the last few tokens, which let a speculative decoder roll back.

use crate::ops::prelude::*;

/// How many states there are along a leading axis. With zero there is one state, and no such axis.
#[derive(Clone, Copy)]
pub struct StateWindow(i64);

impl StateWindow {
    pub fn bind(node: &mut Binder) -> Result<Self> {
        let slots = node.attr_or("state_window", 0)?;
        ensure!((0..=8).contains(&slots), "state_window = {slots} is out of range");
        Ok(Self(slots))
    }

    /// The state that a run starts from, of `dims`. Without a past it is zeros of `dtype`.
    pub fn latest(&self, past: Option<&Array>, dims: &[i64], dtype: DType) -> Result<Array> {
        let Some(past) = past else { return Array::full(dims, dtype, 0) };
        if self.0 == 0 {
            ensure!(past.shape() == dims, "the past state {past} is not {dims:?}");
            return Ok(past.clone());
        }
        ensure!(
            *past.shape() == [&[self.0], dims].concat(),
            "the past state {past} is not {} of {dims:?}",
            self.0
        );
        past.slice_axis(0, Span::new(self.0 - 1, 1))?.reshape(dims)
    }

    /// After how many of `length` tokens each state is kept. The last is after all of them.
    pub fn ends(&self, length: i64) -> impl Iterator<Item = i64> {
        (length - self.0 + 1).max(1).min(length)..=length
    }

    /// The output, from a state for each of [`Self::ends`].
    pub fn stacked(&self, states: &[Array]) -> Result<Array> {
        if self.0 == 0 {
            return Ok(states[0].clone());
        }
        let slots: Vec<_> = states.iter().map(|state| state.unsqueeze(0)).try_collect()?;
        let mut widths = vec![(0, 0); slots[0].rank()];
        widths[0].0 = self.0 - slots.len() as i64;
        Array::concat(&slots.iter().collect_vec(), 0)?.pad(&widths, 0)
    }
}
