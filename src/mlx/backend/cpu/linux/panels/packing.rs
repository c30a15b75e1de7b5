//! Lays weights out in panels.

use std::array;
use std::mem::MaybeUninit;
use std::ops::Range;

use crate::mlx::backend::cpu::linux::formula::TILE_WIDTH;
use crate::mlx::backend::cpu::linux::threads::for_each_part;
use crate::mlx::backend::cpu::linux::view::View;
use crate::mlx::backend::cpu::primitive::{Input, Plain};

/// So many of an output's weights are moved together, so that rows and columns both stay in the cache.
const STRIP: usize = 8;

/// The outputs, of which each group starts a new panel.
#[derive(Clone, Copy)]
pub struct Outputs {
    pub groups: usize,
    pub in_group: usize,
}

impl Outputs {
    pub fn new(outputs: i64, groups: i64) -> Self {
        Self { groups: groups as usize, in_group: (outputs / groups) as usize }
    }

    pub fn panels_in_group(self) -> usize {
        self.in_group.div_ceil(TILE_WIDTH)
    }

    pub fn panels(self) -> usize {
        self.groups * self.panels_in_group()
    }

    pub fn in_panel(self, panel: usize) -> Range<usize> {
        let group = panel / self.panels_in_group();
        let start = group * self.in_group + panel % self.panels_in_group() * TILE_WIDTH;
        start..(start + TILE_WIDTH).min((group + 1) * self.in_group)
    }

    /// Calls `fill` with the outputs of each of the `panels`, and its elements, which start as zeros.
    pub fn fill_panels<T: Plain>(
        self,
        panels: &mut [MaybeUninit<T>],
        fill: impl Fn(Range<usize>, &mut [T]) + Sync,
    ) {
        let len = panels.len() / self.panels();
        for_each_part(panels, len, 4 * len, |first, panels| {
            for (index, panel) in (first..).zip(panels.chunks_mut(len)) {
                panel.fill(MaybeUninit::new(T::default()));
                // SAFETY: every element was just written.
                fill(self.in_panel(index), unsafe { &mut *(std::ptr::from_mut(panel) as *mut [T]) });
            }
        });
    }
}

/// Weights of any strides, with the outputs on their first axis.
pub struct Unpacked<'a, T> {
    elements: &'a [T],
    stride: isize,
    /// Where the first output's weights are.
    places: Vec<usize>,
}

impl<'a, T: Plain> Unpacked<'a, T> {
    pub fn of(input: &Input<'a>) -> Self {
        let depth = input.dims[1..].iter().product::<i64>() as usize;
        let first_output = View::<T>::of(input).at(&[0]).merged();
        let places = (0..depth).map(|index| first_output.offset(index)).collect();
        Self { elements: input.elements(), stride: input.strides[0] as isize, places }
    }

    /// Calls `put` with each strip's place among its output's weights, that output's among `outputs`, and the
    /// strip. The last may end in copies of `fill`.
    #[inline(always)]
    pub fn read(&self, outputs: Range<usize>, fill: T, mut put: impl FnMut(usize, usize, [T; STRIP])) {
        let (strips, rest) = self.places.as_chunks::<STRIP>();
        let columns = || outputs.clone().map(|output| output as isize * self.stride).enumerate();
        let weight = |place: usize, offset| self.elements[place.wrapping_add_signed(offset)];
        for (index, places) in strips.iter().enumerate() {
            if places.is_sorted_by(|a, b| a + 1 == *b) {
                for (column, offset) in columns() {
                    let strip = self.elements[places[0].wrapping_add_signed(offset)..].first_chunk();
                    put(index * STRIP, column, *strip.expect("the strip lies within the weights"));
                }
            } else {
                for (column, offset) in columns() {
                    put(index * STRIP, column, array::from_fn(|at| weight(places[at], offset)));
                }
            }
        }
        if !rest.is_empty() {
            for (column, offset) in columns() {
                let strip = array::from_fn(|at| rest.get(at).map_or(fill, |&place| weight(place, offset)));
                put(strips.len() * STRIP, column, strip);
            }
        }
    }

    /// Copies the weights of `outputs` into the columns of `panel`, each to the row that `row_of` gives its place.
    #[inline(always)]
    pub fn copy(&self, outputs: Range<usize>, panel: &mut [T], row_of: impl Fn(usize) -> usize) {
        let (rows, _) = panel.as_chunks_mut::<TILE_WIDTH>();
        if self.stride == 1 {
            for (index, &place) in self.places.iter().enumerate() {
                rows[row_of(index)][..outputs.len()]
                    .copy_from_slice(&self.elements[place..][outputs.clone()]);
            }
            return;
        }
        let depth = self.places.len();
        self.read(outputs, T::default(), |first, column, strip| {
            for (index, weight) in (first..depth).zip(strip) {
                rows[row_of(index)][column % TILE_WIDTH] = weight;
            }
        });
    }
}
