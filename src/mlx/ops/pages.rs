//! Reading the pages of a paged key-value cache.

use anyhow::Result;
use itertools::Itertools;

use crate::ir::shape::Span;
use crate::mlx::{Array, Indices};

impl Array {
    /// These indices of the first axis. Neighbours are a view, and nothing touches the cache's other pages.
    pub fn pages(&self, pages: &[i64]) -> Result<Self> {
        let runs = pages.chunk_by(|page, next| page + 1 == *next).collect_vec();
        if runs.len() > 1 && !self.is_deferred() {
            let pages = Self::table(pages.len() as i64, |at| pages[at as usize])?;
            return self.take_rows(&Indices::checked(&pages, self.dim(0)?, "index of a page")?);
        }
        let parts: Vec<_> =
            runs.iter().map(|run| self.slice_axis(0, Span::new(run[0], run.len() as i64))).try_collect()?;
        Self::concat(&parts.iter().collect_vec(), 0)
    }
}
