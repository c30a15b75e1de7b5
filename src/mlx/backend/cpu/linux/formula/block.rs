//! The part of a result that a formula is computed for at a time, and the room for its values.

use std::ops::Range;

/// Functions work on whole rows of this many elements.
pub const TILE_WIDTH: usize = 32;

/// A multiple of every product's register tile, and few enough for the first-level cache.
pub const TILE_ROWS: usize = 48;

pub const BLOCK: usize = TILE_ROWS * TILE_WIDTH;

pub type Row = [f32; TILE_WIDTH];

/// One value of a formula for one block. Booleans are 0 and 1.
#[derive(Clone)]
#[repr(C, align(64))]
pub struct Register(pub [f32; BLOCK]);

pub enum TileRows<'a> {
    Adjacent(Range<usize>),
    Listed(&'a [usize]),
}

pub enum Block<'a> {
    /// A part of the row-major sequence.
    Run(Range<usize>),
    /// Some columns of some rows. In a register, each row takes [`TILE_WIDTH`] places.
    Tile { rows: TileRows<'a>, row_length: usize, columns: Range<usize> },
}

impl Block<'_> {
    /// How many rows of a register to compute.
    pub fn height(&self) -> usize {
        match self {
            Self::Run(run) => run.len().div_ceil(TILE_WIDTH),
            Self::Tile { rows: TileRows::Adjacent(rows), .. } => rows.len(),
            Self::Tile { rows: TileRows::Listed(rows), .. } => rows.len(),
        }
    }

    /// The block within a row-major array of the result's shape, if it is whole rows at even distances.
    #[inline(always)]
    pub fn within(&self, array: *const f32) -> Option<Lines> {
        match self {
            Self::Run(run) if run.len().is_multiple_of(TILE_WIDTH) => {
                Some(Lines::adjacent(array.wrapping_add(run.start)))
            }
            Self::Tile { rows: TileRows::Adjacent(rows), row_length, columns }
                if columns.len() == TILE_WIDTH =>
            {
                Some(Lines {
                    start: array.wrapping_add(rows.start * row_length + columns.start),
                    stride: *row_length,
                })
            }
            _ => None,
        }
    }

    /// Calls `work` with each run's start in the result, its start in a register, and its length.
    #[inline(always)]
    pub fn for_each_run(&self, mut work: impl FnMut(usize, usize, usize)) {
        let (rows, row_length, columns) = match self {
            Self::Run(run) => return work(run.start, 0, run.len()),
            Self::Tile { rows, row_length, columns } => (rows, row_length, columns),
        };
        for index in 0..self.height() {
            let row = match rows {
                TileRows::Adjacent(rows) => rows.start + index,
                TileRows::Listed(rows) => rows[index],
            };
            let start = row * row_length + columns.start;
            let place = index * TILE_WIDTH;
            // Lengths that the compiler knows spare a call for each row.
            if columns.len() == TILE_WIDTH {
                work(start, place, TILE_WIDTH);
                continue;
            }
            let mut done = 0;
            macro_rules! take {
                ($($len:literal),*) => {$(
                    if columns.len() & $len != 0 {
                        work(start + done, place + done, $len);
                        done += $len;
                    }
                )*};
            }
            take!(16, 8, 4);
            if done < columns.len() {
                work(start + done, place + done, columns.len() - done);
            }
        }
    }
}

/// Where a value's rows are for one block.
#[derive(Clone, Copy)]
pub struct Lines {
    start: *const f32,
    stride: usize,
}

impl Lines {
    pub fn adjacent(start: *const f32) -> Self {
        Self { start, stride: TILE_WIDTH }
    }

    /// The same row again and again.
    pub fn repeated(start: *const f32) -> Self {
        Self { start, stride: 0 }
    }

    pub fn are_adjacent(self) -> bool {
        self.stride == TILE_WIDTH
    }

    #[inline(always)]
    pub fn at(self, row: usize, column: usize) -> *const f32 {
        self.start.wrapping_add(row * self.stride + column)
    }
}
