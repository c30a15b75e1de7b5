//! Reading an operand of any strides.

use std::borrow::Cow;
use std::marker::PhantomData;
use std::ops::Range;

use rten_tensor::Matrix;
use smallvec::SmallVec;

use super::threads::for_each_part;
use crate::mlx::backend::cpu::primitive::{Input, Plain};

/// Each axis's size and stride.
type Axes = SmallVec<[(usize, isize); 6]>;

#[derive(Clone)]
pub struct View<'a, T> {
    elements: &'a [T],
    origin: usize,
    axes: Axes,
}

impl<'a, T: Plain> View<'a, T> {
    pub fn of(input: &Input<'a>) -> Self {
        let axes =
            input.dims.iter().zip(input.strides).map(|(&dim, &stride)| (dim as usize, stride as isize));
        Self { elements: input.elements(), origin: input.origin, axes: axes.collect() }
    }

    /// Whether the kernel's result has taken over this operand's buffer.
    pub fn is_in_result(&self) -> bool {
        self.elements.is_empty()
    }

    pub fn broadcast(mut self, dims: &[i64]) -> Self {
        self.axes.insert_many(0, (self.axes.len()..dims.len()).map(|_| (1, 0)));
        for (axis, &dim) in self.axes.iter_mut().zip(dims).filter(|(axis, _)| axis.0 == 1) {
            *axis = (dim as usize, 0);
        }
        self
    }

    /// The part at an index of the leading axes.
    pub fn at(&self, index: &[usize]) -> Self {
        let offset = index.iter().zip(&self.axes).map(|(&at, axis)| at as isize * axis.1).sum();
        let origin = self.origin.wrapping_add_signed(offset);
        let axes = self.axes[index.len()..].into();
        Self { elements: self.elements, origin, axes }
    }

    /// Whether every index of an axis leads to the same elements.
    pub fn repeats_along(&self, axis: usize) -> bool {
        matches!(self.axes[axis], (1, _) | (_, 0))
    }

    /// A view of two axes, in a form for inner loops.
    #[inline(always)]
    pub fn grid(&self) -> Grid<'a, T> {
        let [(rows, row_stride), (columns, column_stride)] = *self.axes else {
            panic!("a grid has two axes")
        };
        Grid {
            origin: self.elements.as_ptr().wrapping_add(self.origin),
            dims: [rows, columns],
            strides: [row_stride, column_stride],
            elements: PhantomData,
        }
    }

    /// The same row-major sequence on as few axes as can be, so that its runs are long.
    pub fn merged(self) -> Self {
        let mut axes = Axes::new();
        for &(dim, stride) in self.axes.iter().filter(|axis| axis.0 != 1) {
            match axes.last_mut() {
                Some(outer) if outer.1 == stride * dim as isize => *outer = (outer.0 * dim, stride),
                _ => axes.push((dim, stride)),
            }
        }
        if axes.is_empty() {
            axes.push((1, 1));
        }
        Self { axes, ..self }
    }

    /// A merged view's elements, if they are adjacent.
    pub fn as_dense(&self) -> Option<&'a [T]> {
        let [(len, 1)] = *self.axes else { return None };
        Some(&self.elements[self.origin..][..len])
    }

    /// After how many elements a merged view repeats, if it is one element or one row again and again.
    pub fn period(&self) -> Option<usize> {
        match *self.axes {
            [(_, 0)] | [(1, _)] => Some(1),
            [(_, 0), (len, _)] => Some(len),
            _ => None,
        }
    }

    /// How often each element of a merged view comes in a row.
    pub fn repeats(&self) -> usize {
        match self.axes.last() {
            Some(&(len, 0)) => len,
            _ => 1,
        }
    }

    /// Where an element of a merged view's row-major sequence is in the operand.
    pub fn offset(&self, mut index: usize) -> usize {
        let mut offset = self.origin;
        for &(dim, stride) in self.axes[1..].iter().rev() {
            offset = offset.wrapping_add_signed((index % dim) as isize * stride);
            index /= dim;
        }
        offset.wrapping_add_signed(index as isize * self.axes[0].1)
    }

    /// Fills `target` with the row-major sequence from `start` on.
    pub fn read(&self, mut start: usize, mut target: &mut [T]) {
        let (&(width, stride), outer) = self.axes.split_last().expect("a merged view has an axis");
        let (height, step) = outer.last().copied().unwrap_or((1, 0));
        while !target.is_empty() {
            let row = start / width;
            let mut column = start % width;
            let mut first = self.offset(start - column);
            for _ in row % height..height {
                let len = (width - column).min(target.len());
                if len == 0 {
                    return;
                }
                let Some(run) = target.split_off_mut(..len) else { return };
                let at = first.wrapping_add_signed(column as isize * stride);
                match stride {
                    0 => run.fill(self.elements[at]),
                    1 => run.copy_from_slice(&self.elements[at..][..len]),
                    _ => (0..).zip(run).for_each(|(index, element)| {
                        *element = self.elements[at.wrapping_add_signed(index * stride)];
                    }),
                }
                start += len;
                column = 0;
                first = first.wrapping_add_signed(step);
            }
        }
    }

    /// `len` elements of the row-major sequence, which go through `scratch` unless they are adjacent.
    pub fn run<'b>(&'b self, start: usize, len: usize, scratch: &'b mut Vec<T>) -> &'b [T] {
        let (width, stride) = self.axes[self.axes.len() - 1];
        if stride == 1 && start % width + len <= width {
            return &self.elements[self.offset(start)..][..len];
        }
        scratch.resize(len, T::default());
        self.read(start, scratch);
        scratch
    }

    /// All elements in row-major order.
    pub fn into_dense(self) -> Cow<'a, [T]> {
        let view = self.merged();
        if let Some(elements) = view.as_dense() {
            return Cow::Borrowed(elements);
        }
        let mut dense = vec![T::default(); view.axes.iter().map(|axis| axis.0).product()];
        for_each_part(&mut dense, 1, 1, |start, part| view.read(start, part));
        Cow::Owned(dense)
    }

    /// The last axis as columns and all others as rows. They go through `scratch` if need be.
    pub fn matrix<'b>(&'b self, scratch: &'b mut Cow<'a, [T]>) -> Matrix<'b, T> {
        let (&(columns, step), outer) = self.axes.split_last().expect("a matrix has axes");
        let rows = outer.iter().map(|axis| axis.0).product();
        let (elements, strides) = match *(Self { axes: outer.into(), ..*self }).merged().axes {
            [(_, stride @ 0..)] if step >= 0 => {
                (&self.elements[self.origin..], [stride as usize, step as usize])
            }
            _ => {
                *scratch = self.clone().into_dense();
                (&**scratch, [columns, 1])
            }
        };
        Matrix::from_slice_with_strides([rows, columns], elements, strides)
            .expect("the slice spans the matrix")
    }
}

/// A matrix whose strides may also be negative.
#[derive(Clone, Copy)]
pub struct Grid<'a, T> {
    origin: *const T,
    dims: [usize; 2],
    strides: [isize; 2],
    elements: PhantomData<&'a T>,
}

impl<T: Plain> Grid<'_, T> {
    pub fn dims(self) -> [usize; 2] {
        self.dims
    }

    #[inline(always)]
    pub fn rows(self, rows: Range<usize>) -> Self {
        assert!(rows.end <= self.dims[0]);
        let origin = self.origin.wrapping_offset(rows.start as isize * self.strides[0]);
        Self { origin, dims: [rows.len(), self.dims[1]], ..self }
    }

    pub fn transposed(mut self) -> Self {
        self.dims.reverse();
        self.strides.reverse();
        self
    }

    #[inline(always)]
    pub fn row(self, row: usize, columns: Range<usize>) -> impl Iterator<Item = T> {
        assert!(row < self.dims[0] && columns.end <= self.dims[1]);
        // SAFETY: as asserted.
        columns.map(move |column| unsafe { self.get(row, column) })
    }

    /// # Safety
    ///
    /// The indices must be within the dimensions.
    #[inline(always)]
    pub unsafe fn get(self, row: usize, column: usize) -> T {
        // SAFETY: the operand's elements span all of its indices.
        unsafe {
            self.origin.offset(row as isize * self.strides[0] + column as isize * self.strides[1]).read()
        }
    }
}
