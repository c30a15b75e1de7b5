//! Finds the windows of a channels-last array, which a product reads where they are.

use std::ops::Range;

use itertools::Itertools;
use smallvec::SmallVec;

use super::register_tile::{Factors, Lookahead, ROWS, Starts};
use super::tiling::Tile;
use crate::mlx::backend::cpu::primitive::Plain;
use crate::mlx::{Array, Window};

/// Pixels with fewer channels are copied into whole patches, which costs less than finding each.
const LEAST_CHANNELS_IN_PLACE: usize = 8;

/// A spatial axis, with its size in the input and in the result.
#[derive(Clone, Copy)]
pub struct Axis {
    pub window: Window,
    pub dim: i64,
    pub count: usize,
}

impl Axis {
    /// The axes of a convolution of `x` whose result has `dims`. There are none if it is a plain product.
    pub fn all(x: &Array, windows: &[Window], dims: &[i64]) -> Vec<Self> {
        if windows.iter().all(|&window| window == Window::UNIT) {
            return Vec::new();
        }
        let axis = |(at, &window)| Self { window, dim: x.shape()[at], count: dims[at] as usize };
        (1usize..).zip(windows).map(axis).collect()
    }

    /// Where the window at a position starts. In the padding before the input, it is negative.
    #[inline(always)]
    fn first(&self, position: usize) -> i64 {
        position as i64 * self.window.stride - self.window.before
    }

    #[inline(always)]
    fn is_clear(&self, position: usize) -> bool {
        self.first(position) >= 0 && self.first(position) + self.window.extent() <= self.dim
    }

    /// Where a window's element lies, unless it is in the padding.
    #[inline(always)]
    pub fn place(&self, position: usize, tap: i64) -> Option<usize> {
        let place = self.first(position) + tap * self.window.dilation;
        (0..self.dim).contains(&place).then_some(place as usize)
    }
}

type Position = SmallVec<[usize; 3]>;

/// An element of the window.
struct Tap {
    places: SmallVec<[i64; 3]>,
    /// From the window's first element.
    offset: usize,
}

pub struct Patches<'a, T> {
    x: &'a [T],
    axes: &'a [Axis],
    channels: usize,
    /// The channels in a group.
    width: usize,
    taps: Vec<Tap>,
    /// A pixel of the padding.
    fill: Vec<T>,
    /// If patches are copied, the runs of adjacent elements in one that is clear of the padding.
    runs: Option<Vec<Range<usize>>>,
}

/// The patches of a block of the result's positions.
#[derive(Default)]
pub struct Rows<T> {
    starts: Vec<Starts>,
    copies: Vec<T>,
}

impl<'a, T: Plain> Patches<'a, T> {
    const IN_A_WORD: usize = 4 / size_of::<T>();

    /// Patches that are never copied.
    pub fn in_place(x: &'a [T], axes: &'a [Axis], [channels, width]: [usize; 2], fill: T) -> Self {
        let tap = |places: Vec<i64>| {
            let along = axes.iter().zip(&places);
            let pixel = along.fold(0i64, |all, (axis, place)| {
                all.wrapping_mul(axis.dim).wrapping_add(place * axis.window.dilation)
            });
            Tap { places: places.into(), offset: (pixel as usize).wrapping_mul(channels) }
        };
        let taps = axes.iter().map(|axis| 0..axis.window.size).multi_cartesian_product().map(tap).collect();
        Self { x, axes, channels, width, taps, fill: vec![fill; width], runs: None }
    }

    pub fn new(x: &'a [T], axes: &'a [Axis], [channels, width]: [usize; 2], fill: T) -> Self {
        let mut patches = Self::in_place(x, axes, [channels, width], fill);
        let is_narrow = width < LEAST_CHANNELS_IN_PLACE && patches.taps.len() > 1;
        if is_narrow || !width.is_multiple_of(Self::IN_A_WORD) {
            let pixels = patches.taps.iter().map(|tap| tap.offset..tap.offset.wrapping_add(width));
            let join = |a: Range<usize>, b: Range<usize>| {
                if a.end == b.start { Ok(a.start..b.end) } else { Err((a, b)) }
            };
            patches.runs = Some(pixels.coalesce(join).collect());
        }
        patches
    }

    /// How many starts a patch has, and how many words each leads to.
    pub fn extent(&self) -> [usize; 2] {
        match self.runs {
            Some(_) => [1, (self.taps.len() * self.width).div_ceil(Self::IN_A_WORD)],
            None => [self.taps.len(), self.width / Self::IN_A_WORD],
        }
    }

    pub fn words(&self) -> usize {
        self.extent().iter().product()
    }

    /// Where the window of the result's `row` starts, which may have wrapped around if it is in the padding.
    fn locate(&self, mut row: usize, group: usize) -> (Position, usize) {
        let mut position = Position::from_elem(0, self.axes.len());
        for (place, axis) in position.iter_mut().zip(self.axes).rev() {
            *place = row % axis.count;
            row /= axis.count;
        }
        let pixel = position.iter().zip(self.axes).fold(row as i64, |outer, (&place, axis)| {
            outer.wrapping_mul(axis.dim).wrapping_add(axis.first(place))
        });
        (position, (pixel as usize).wrapping_mul(self.channels).wrapping_add(group * self.width))
    }

    /// Calls `work` with the start of the window of each of the result's `rows`, and with its position
    /// unless it is clear of the padding.
    #[inline(always)]
    fn for_each_window(
        &self,
        mut rows: Range<usize>,
        group: usize,
        mut work: impl FnMut(usize, Option<&[usize]>),
    ) {
        let Some((last, outer)) = self.axes.split_last() else {
            return rows.for_each(|row| work(row * self.channels + group * self.width, None));
        };
        while !rows.is_empty() {
            let (mut position, mut start) = self.locate(rows.start, group);
            let is_line_clear = outer.iter().zip(&position).all(|(axis, &place)| axis.is_clear(place));
            let first = position[outer.len()];
            let len = rows.len().min(last.count - first);
            for place in first..first + len {
                if is_line_clear && last.is_clear(place) {
                    work(start, None);
                } else {
                    position[outer.len()] = place;
                    work(start, Some(&position));
                }
                start = start.wrapping_add(last.window.stride as usize * self.channels);
            }
            rows.start += len;
        }
    }

    #[inline(always)]
    fn pixel(&self, position: &[usize], start: usize, tap: &Tap) -> &[T] {
        let mut along = self.axes.iter().zip(position).zip(&tap.places);
        if along.all(|((axis, &position), &tap)| axis.place(position, tap).is_some()) {
            &self.x[start.wrapping_add(tap.offset)..][..self.width]
        } else {
            &self.fill
        }
    }

    pub fn read(&self, rows: Range<usize>, group: usize, into: &mut Rows<T>) {
        let [taps, words] = self.extent();
        let Rows { starts, copies } = into;
        let count = rows.len();
        starts.resize(count.div_ceil(ROWS) * taps, [std::ptr::null(); ROWS]);
        let mut row = 0;
        if let Some(runs) = &self.runs {
            // The end of the last word stays zero.
            let len = words * Self::IN_A_WORD;
            copies.resize(count * len, T::default());
            self.for_each_window(rows, group, |start, position| {
                let mut patch = &mut copies[row * len..][..len];
                let mut append = |run: &[T]| {
                    patch.split_off_mut(..run.len()).expect("a patch holds its runs").copy_from_slice(run);
                };
                match position {
                    None => runs.iter().for_each(|run| append(&self.x[start + run.start..start + run.end])),
                    Some(position) => {
                        self.taps.iter().for_each(|tap| append(self.pixel(position, start, tap)))
                    }
                }
                row += 1;
            });
            for (row, patch) in copies.chunks(len).enumerate() {
                starts[row / ROWS][row % ROWS] = patch.as_ptr().cast();
            }
        } else {
            let reach = self.taps[taps - 1].offset.wrapping_add(self.width);
            self.for_each_window(rows, group, |start, position| {
                let entries = starts[row / ROWS * taps..].iter_mut().zip(&self.taps);
                let place = row % ROWS;
                if let Some(position) = position {
                    entries.for_each(|(entry, tap)| {
                        entry[place] = self.pixel(position, start, tap).as_ptr().cast()
                    });
                } else {
                    let window = self.x[start..start + reach].as_ptr();
                    entries.for_each(|(entry, tap)| entry[place] = window.wrapping_add(tap.offset).cast());
                }
                row += 1;
            });
        }
        // A register tile's spare rows read what its last row does.
        let last = (count - 1) % ROWS;
        for entry in &mut starts[(count - 1) / ROWS * taps..] {
            let start = entry[last];
            entry[last..].fill(start);
        }
    }

    /// The starts of a block's `rows`, from those of the register tile that has row `first` on.
    pub fn starts<'b>(&'b self, rows: &'b Rows<T>, first: usize) -> &'b [Starts] {
        &rows.starts[first / ROWS * self.extent()[0]..]
    }

    pub fn factors<'b>(&'b self, rows: &'b Rows<T>, tile: &Tile, panel: &'b [u8]) -> Factors<'b> {
        let lookahead = Lookahead::for_tile(panel, tile, ROWS, self.words());
        let starts = self.starts(rows, tile.place_in_block());
        // SAFETY: `read` took each start from a slice of that many words, in the input, the fill or the copies.
        unsafe { Factors::new(starts, self.extent(), panel, tile.columns.len(), lookahead) }
            .bound_for(tile.destination)
    }
}
