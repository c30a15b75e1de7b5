//! One strided copy, in tiles of two axes that fit the first-level cache.

use std::mem::MaybeUninit;
use std::slice;

use itertools::Itertools;
use smallvec::SmallVec;

use super::threads::{for_each_part, vectorized};
use super::write;
use crate::mlx::backend::cpu::primitive::Plain;

/// The elements in a tile.
const TILE: usize = 4096;

/// The side of a block that is transposed whole. For float32 it is a cache line.
const BLOCK: usize = 16;

/// A loop over fewer elements costs more than they do.
const SHORT: usize = 8;

/// From this many elements on, it pays to choose the widest vectors for a fill.
const LONG_FILL: usize = 256;

/// From about this many bytes on, glibc copies with `rep movsb`. On AMD's processors that is ten times
/// slower if the target lies just past the source, modulo a page, as MLX's buffers do past NumPy's.
const MOST_BYTES: usize = 2048;

#[inline(always)]
pub fn copy_run<T: Plain>(target: &mut [MaybeUninit<T>], source: &[T]) {
    let len = MOST_BYTES / size_of::<T>();
    for (target, source) in target.chunks_mut(len).zip(source.chunks(len)) {
        write(target, source.iter().copied());
    }
}

/// An axis, with its strides in the source and in the target.
#[derive(Clone, Copy)]
pub struct Axis {
    pub len: usize,
    pub from: isize,
    pub to: usize,
}

impl Axis {
    const UNIT: Self = Self { len: 1, from: 0, to: 0 };

    fn with_len(self, len: usize) -> Self {
        Self { len, ..self }
    }
}

/// A place in the source, and the one in the target that it goes to.
#[derive(Clone, Copy)]
struct Cursor<T>(*const T, *mut T);

// SAFETY: the threads read the source, and each writes tiles of its own.
unsafe impl<T> Sync for Cursor<T> {}

impl<T: Plain> Cursor<T> {
    #[inline(always)]
    fn moved(self, axis: Axis, steps: usize) -> Self {
        Self(self.0.wrapping_offset(axis.from * steps as isize), self.1.wrapping_add(axis.to * steps))
    }

    /// # Safety
    ///
    /// Here and in the other methods, the axes stay within the source and the target.
    #[inline(always)]
    unsafe fn copy_line(self, axis: Axis) {
        // SAFETY: the caller vouches for the line, and the target is apart from the source.
        unsafe {
            match (axis.from, axis.to) {
                (1, 1) => {
                    let line = slice::from_raw_parts(self.0, axis.len);
                    copy_run(slice::from_raw_parts_mut(self.1.cast(), axis.len), line);
                }
                (0, 1) => {
                    let value = MaybeUninit::new(self.0.read());
                    let line = slice::from_raw_parts_mut(self.1.cast(), axis.len);
                    if axis.len < LONG_FILL { line.fill(value) } else { vectorized!(line.fill(value)) }
                }
                _ => (0..axis.len).map(|at| self.moved(axis, at)).for_each(|at| at.1.write(at.0.read())),
            }
        }
    }

    unsafe fn copy_lines(self, rows: Axis, columns: Axis) {
        let is_narrow = columns.len < SHORT && columns.len < rows.len;
        let (outer, inner) = if is_narrow { (columns, rows) } else { (rows, columns) };
        for at in 0..outer.len {
            // SAFETY: the line is part of the caller's tile.
            unsafe { self.moved(outer, at).copy_line(inner) };
        }
    }

    /// For a block whose rows are adjacent in the source, and whose columns are in the target. Both
    /// sides move whole cache lines, since strides of a power of two would evict them between uses.
    #[inline(always)]
    unsafe fn transpose_block(self, rows: Axis, columns: Axis) {
        // SAFETY: each read is one column of the caller's block.
        let read = |column| unsafe { self.moved(columns, column).0.cast::<[T; BLOCK]>().read() };
        let block: [[T; BLOCK]; BLOCK] = std::array::from_fn(read);
        #[cfg(target_arch = "x86_64")]
        if size_of::<T>() == 4 {
            use std::arch::x86_64::{_MM_TRANSPOSE4_PS, _mm_loadu_ps, _mm_storeu_ps};
            for row in (0..BLOCK).step_by(4) {
                for column in (0..BLOCK).step_by(4) {
                    // SAFETY: these are four by four elements of the block, and every x86-64 has SSE.
                    unsafe {
                        let load = |at: usize| _mm_loadu_ps(block[column + at].as_ptr().add(row).cast());
                        let [mut a, mut b, mut c, mut d] = [load(0), load(1), load(2), load(3)];
                        _MM_TRANSPOSE4_PS(&mut a, &mut b, &mut c, &mut d);
                        for (at, vector) in [a, b, c, d].into_iter().enumerate() {
                            _mm_storeu_ps(self.moved(rows, row + at).1.add(column).cast(), vector);
                        }
                    }
                }
            }
            return;
        }
        for row in 0..BLOCK {
            let line: [T; BLOCK] = block.each_ref().map(|column| column[row]);
            // SAFETY: this is one row of the caller's block.
            unsafe { self.moved(rows, row).1.cast::<[T; BLOCK]>().write(line) };
        }
    }

    unsafe fn copy_tile(self, rows: Axis, columns: Axis) {
        let is_transpose = rows.from == 1 && columns.to == 1 && columns.from.abs() > 1;
        // SAFETY: the blocks and the lines are parts of the caller's tile.
        unsafe {
            if !is_transpose || rows.len < BLOCK || columns.len < BLOCK {
                return self.copy_lines(rows, columns);
            }
            // A last block that would be partial overlaps the one before it.
            let starts = |len: usize| (0..len).step_by(BLOCK).map(move |at| at.min(len - BLOCK));
            for column in starts(columns.len) {
                for row in starts(rows.len) {
                    self.moved(rows, row).moved(columns, column).transpose_block(rows, columns);
                }
            }
        }
    }
}

fn merged(axes: &[Axis]) -> SmallVec<[Axis; 6]> {
    let mut merged = SmallVec::<[Axis; 6]>::new();
    for &axis in axes.iter().filter(|axis| axis.len > 1) {
        match merged.last_mut() {
            Some(outer) if (outer.from, outer.to) == (axis.from * axis.len as isize, axis.to * axis.len) => {
                *outer = axis.with_len(outer.len * axis.len);
            }
            _ => merged.push(axis),
        }
    }
    merged
}

/// Which of `axes` makes the best tiles with the target's last axis.
fn partner(axes: &[Axis], columns: Axis) -> Option<usize> {
    let is_closer = |&at: &usize| (1..columns.from.abs()).contains(&axes[at].from.abs());
    let closest = (0..axes.len()).filter(is_closer).min_by_key(|&at| axes[at].from.abs());
    let best = closest.or(axes.len().checked_sub(1))?;
    if axes[best].len * columns.len >= SHORT * SHORT {
        return Some(best);
    }
    axes.iter().position_max_by_key(|axis| axis.len)
}

/// Copies from `origin` of `source` on. The axes are not empty, and have the target's order.
pub fn copy<T: Plain>(source: &[T], origin: usize, target: &mut [MaybeUninit<T>], axes: &[Axis]) {
    let mut outer = merged(axes);
    let mut lowest = origin as isize;
    let mut highest = lowest;
    let mut last = 0;
    for axis in outer.iter().rev() {
        assert!(axis.to > last, "the target's elements overlap");
        let reach = axis.from * (axis.len - 1) as isize;
        lowest += reach.min(0);
        highest += reach.max(0);
        last += axis.to * (axis.len - 1);
    }
    assert!(lowest >= 0 && highest < source.len() as isize && last < target.len(), "a copy is out of range");

    let columns = outer.pop().unwrap_or(Axis::UNIT);
    let rows = partner(&outer, columns).map_or(Axis::UNIT, |at| outer.remove(at));
    let is_in_sequence = (0..=1).contains(&columns.from) && columns.to == 1;
    let most_columns = if is_in_sequence { 16 * TILE } else { (TILE / rows.len).max(4 * BLOCK) };
    let width = columns.len.div_ceil(columns.len.div_ceil(most_columns)).next_multiple_of(BLOCK);
    // A transpose reads long runs of a few columns, which the processor can fetch ahead.
    let size = if rows.from == 1 && columns.len >= BLOCK { 8 * TILE } else { TILE };
    let height = (size / width.min(columns.len)).max(1);
    let height = if height > BLOCK { height.next_multiple_of(BLOCK) } else { height };
    let across = columns.len.div_ceil(width);
    let down = rows.len.div_ceil(height);
    let count = outer.iter().map(|axis| axis.len).product::<usize>() * down * across;
    let cost = width.min(columns.len) * height.min(rows.len);
    let start = &Cursor(source[origin..].as_ptr(), target.as_mut_ptr().cast::<T>());
    for_each_part(&mut vec![(); count], 1, cost, |first, tiles| {
        for tile in first..first + tiles.len() {
            let column = tile % across * width;
            let row = tile / across % down * height;
            let mut cursor = start.moved(rows, row).moved(columns, column);
            let mut rest = tile / across / down;
            for &axis in outer.iter().rev() {
                cursor = cursor.moved(axis, rest % axis.len);
                rest /= axis.len;
            }
            let rows = rows.with_len(height.min(rows.len - row));
            let columns = columns.with_len(width.min(columns.len - column));
            // SAFETY: the axes were checked above, and no two tiles share an element of the target.
            unsafe { cursor.copy_tile(rows, columns) };
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_order_of_axes_and_any_steps_are_copied() {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..300 {
            let rank = random.usize(1..5);
            let longest = [0, 9000, 150, 40, 18][rank];
            let mut axes = (0..rank).map(|_| Axis::UNIT.with_len(random.usize(1..longest))).collect_vec();
            let mut order = (0..rank).collect_vec();
            random.shuffle(&mut order);
            let mut size = 1;
            let mut origin = 0;
            for at in order {
                let step = [1, 1, 1, 1, 2, 0, -1][random.usize(..7)];
                axes[at].from = size * step;
                origin -= (axes[at].from * (axes[at].len - 1) as isize).min(0);
                size *= (axes[at].len as isize * step.abs()).max(1);
            }
            let mut count = 1;
            for axis in axes.iter_mut().rev() {
                axis.to = count;
                count *= axis.len;
            }
            let source = (0..size as i32).collect_vec();
            let mut target = vec![MaybeUninit::new(-1); count];
            copy(&source, origin as usize, &mut target, &axes);
            for (at, got) in target.iter().enumerate() {
                let offset: isize =
                    axes.iter().map(|axis| (at / axis.to % axis.len) as isize * axis.from).sum();
                // SAFETY: the target began initialized.
                assert_eq!(unsafe { got.assume_init() } as isize, origin + offset);
            }
        }
    }
}
