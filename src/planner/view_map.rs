//! Which values are windows onto another's bytes.

use std::collections::HashMap;

use super::ValueId;

/// `view → source` edges. An edge means that the view *may* alias its source.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ViewMap {
    sources: HashMap<ValueId, ValueId>,
}

impl ViewMap {
    pub fn new() -> Self {
        Self::default()
    }

    /// From `(view, source)` pairs.
    pub fn from_pairs(pairs: impl IntoIterator<Item = (ValueId, ValueId)>) -> Self {
        Self { sources: pairs.into_iter().collect() }
    }

    pub fn insert(&mut self, view: ValueId, source: ValueId) {
        self.sources.insert(view, source);
    }

    pub fn remove(&mut self, view: ValueId) {
        self.sources.remove(&view);
    }

    pub fn is_view(&self, value: ValueId) -> bool {
        self.sources.contains_key(&value)
    }

    pub fn source_of(&self, value: ValueId) -> Option<ValueId> {
        self.sources.get(&value).copied()
    }

    /// The owner of the value's bytes: itself unless it is a view. A cycle ends at one of its members.
    pub fn root(&self, value: ValueId) -> ValueId {
        let chain = std::iter::successors(Some(value), |&view| self.source_of(view));
        chain.take(self.len() + 1).last().unwrap_or(value)
    }

    pub fn len(&self) -> usize {
        self.sources.len()
    }

    pub fn is_empty(&self) -> bool {
        self.sources.is_empty()
    }

    /// The roots of values `0..count`, following each edge once.
    pub fn fold(&self, count: usize) -> Vec<ValueId> {
        let mut roots: Vec<ValueId> = (0..count).collect();
        let mut seen = vec![false; count];
        let mut chain = Vec::new();
        for mut value in 0..count {
            while !seen[value] {
                seen[value] = true;
                chain.push(value);
                value = self.source_of(value).unwrap_or(value);
            }
            let root = roots[value];
            chain.drain(..).for_each(|view| roots[view] = root);
        }
        roots
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn chains_end_at_the_owner() {
        let mut views = ViewMap::new();
        assert!(views.is_empty());
        views.insert(2, 1);
        views.insert(1, 0);
        assert_eq!(views, ViewMap::from_pairs([(1, 0), (2, 1)]));
        assert_eq!((views.len(), views.is_view(2), views.is_view(0)), (2, true, false));
        assert_eq!((views.source_of(2), views.source_of(0)), (Some(1), None));
        assert_eq!([0, 1, 2, 3].map(|value| views.root(value)), [0, 0, 0, 3]);
        assert_eq!(views.fold(4), [0, 0, 0, 3]);
    }

    #[test]
    fn cycles_end_at_one_of_their_members() {
        let views = ViewMap::from_pairs([(0, 1), (1, 2), (2, 1), (3, 3)]);
        assert!([1, 2].contains(&views.root(0)));
        assert_eq!(views.root(3), 3);
        assert_eq!(views.fold(4), [1, 1, 1, 3]);
    }

    #[test]
    fn a_chain_too_long_for_quadratic_work_folds() {
        let count = 300_000;
        let views = ViewMap::from_pairs((1..count).map(|source| (source - 1, source)));
        assert!(views.fold(count).iter().all(|&root| root == count - 1));
    }
}
