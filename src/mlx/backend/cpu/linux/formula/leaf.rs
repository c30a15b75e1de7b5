//! Reads a formula's operands as float32, whatever their types and strides.

use std::slice;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::block::{BLOCK, Block, Lines, Register, Row, TILE_WIDTH};
use crate::ir::DType;
use crate::mlx::backend::cpu::linux::threads::vectorized;
use crate::mlx::backend::cpu::linux::view::View;
use crate::mlx::backend::cpu::primitive::{Input, Plain};

/// An operand that repeats within this many elements is laid out once for the whole kernel.
const MOST_PERIOD: usize = 8192;

pub fn can_read(dtype: DType) -> bool {
    use DType::*;
    matches!(dtype, F32 | F16 | BF16 | Bool | U8 | I8 | U16 | I16 | I32 | I64)
}

/// The first element of a row-major array.
#[derive(Clone, Copy)]
pub struct Dense(pub *const u8);

// SAFETY: an array that is also the result is read and written by the one thread that has the block.
unsafe impl Sync for Dense {}

type Reader<'a> = Box<dyn Fn(&Block, &mut Register) + Sync + 'a>;

pub enum Leaf<'a> {
    Scalar(Row),
    /// A row, followed by enough repeats for a block to start anywhere in it.
    Repeating {
        elements: Vec<f32>,
        period: usize,
    },
    /// `dense` is there if it is row-major, with its type.
    Other {
        read: Reader<'a>,
        dense: Option<(Dense, DType)>,
        /// How often each element comes in a row, as a channel's does when channels are first.
        repeats: usize,
    },
}

impl<'a> Leaf<'a> {
    /// `result` is where the elements are if the result has taken over the operand's buffer.
    pub fn new(input: &Input<'a>, dtype: DType, dims: &[i64], result: Dense) -> Self {
        macro_rules! each {
            ($type:ty, $convert:expr) => {
                Self::typed::<$type>(
                    input,
                    dims,
                    result,
                    dtype,
                    #[inline(always)]
                    |elements, floats| {
                        floats
                            .iter_mut()
                            .zip(elements)
                            .for_each(|(float, &element)| *float = $convert(element))
                    },
                )
            };
        }
        match dtype {
            DType::F32 => each!(f32, |x| x),
            DType::F16 => Self::typed(input, dims, result, dtype, <[f16]>::convert_to_f32_slice),
            DType::BF16 => each!(u16, |x| bf16::from_bits(x).to_f32()),
            DType::Bool => each!(u8, |x| f32::from(u8::from(x != 0))),
            DType::U8 => each!(u8, f32::from),
            DType::I8 => each!(i8, f32::from),
            DType::U16 => each!(u16, f32::from),
            DType::I16 => each!(u16, |x| f32::from(x as i16)),
            DType::I32 => each!(i32, |x| x as f32),
            DType::I64 => each!(i64, |x| x as f32),
            _ => unreachable!("a formula cannot read {dtype}"),
        }
    }

    fn typed<T: Plain + 'a>(
        input: &Input<'a>,
        dims: &[i64],
        result: Dense,
        dtype: DType,
        widen: impl Fn(&[T], &mut [f32]) + Sync + 'a,
    ) -> Self {
        let view = View::<T>::of(input).broadcast(dims).merged();
        let mut dense = Some(result);
        if !view.is_in_result() {
            dense = view.as_dense().map(|elements| Dense(elements.as_ptr().cast()));
            let row_length = dims.last().map_or(1, |&dim| dim as usize);
            if let Some(period) = view.period()
                && (period == 1 || period == row_length && period <= MOST_PERIOD)
            {
                return Self::repeating(&view, period, dims.iter().product::<i64>() as usize, widen);
            }
        }
        let repeats = view.repeats();
        let read = move |block: &Block, register: &mut Register| {
            let mut scratch = Vec::new();
            vectorized!(match dense {
                Some(dense) => block.for_each_run(
                    #[inline(always)]
                    |start, place, len| {
                        // SAFETY: the operand has the result's shape, and a block lies within the result.
                        let elements = unsafe { slice::from_raw_parts(dense.0.cast::<T>().add(start), len) };
                        widen(elements, &mut register.0[place..][..len]);
                    }
                ),
                None => block.for_each_run(
                    #[inline(always)]
                    |start, place, len| widen(
                        view.run(start, len, &mut scratch),
                        &mut register.0[place..][..len]
                    )
                ),
            });
        };
        Self::Other { read: Box::new(read), dense: dense.map(|dense| (dense, dtype)), repeats }
    }

    fn repeating<T: Plain>(
        view: &View<T>,
        period: usize,
        size: usize,
        widen: impl Fn(&[T], &mut [f32]),
    ) -> Self {
        let mut scratch = Vec::new();
        let row = view.run(0, period, &mut scratch);
        if period == 1 {
            let mut scalar = [0.0];
            widen(row, &mut scalar);
            return Self::Scalar([scalar[0]; TILE_WIDTH]);
        }
        let len = (period + BLOCK).min(size + TILE_WIDTH);
        let mut elements = Vec::with_capacity(len);
        elements.resize(period, 0.0);
        widen(row, &mut elements);
        while elements.len() < len {
            elements.extend_from_within(..elements.len().min(len - elements.len()));
        }
        Self::Repeating { elements, period }
    }

    /// The block's elements, which go through `register` if they do not lie as a function needs them.
    #[inline(always)]
    pub fn lines(&self, block: &Block, register: &mut Register) -> Lines {
        match (self, block) {
            (Self::Scalar(row), _) => Lines::repeated(row.as_ptr()),
            (Self::Repeating { elements, period }, Block::Run(run)) => {
                Lines::adjacent(elements[run.start % period..].as_ptr())
            }
            (Self::Repeating { elements, .. }, Block::Tile { columns, .. }) => {
                Lines::repeated(elements[columns.start..].as_ptr())
            }
            (Self::Other { read, repeats, .. }, Block::Run(run))
                if run.len() <= *repeats && run.start % repeats + run.len() <= *repeats =>
            {
                read(&Block::Run(run.start..run.start + 1), register);
                let value = register.0[0];
                // A function may write its result over this register, and comes to this row last.
                let last_row = &mut register.0[BLOCK - TILE_WIDTH..];
                last_row.fill(value);
                Lines::repeated(last_row.as_ptr())
            }
            (Self::Other { read, dense, .. }, _) => {
                if let Some((floats, DType::F32)) = dense
                    && let Some(lines) = block.within(floats.0.cast())
                {
                    return lines;
                }
                read(block, register);
                Lines::adjacent(register.0.as_ptr())
            }
        }
    }
}
