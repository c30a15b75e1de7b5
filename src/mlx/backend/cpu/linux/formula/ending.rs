//! Runs a formula's program on blocks of its result, and stores them.

use std::cell::Cell;
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::{mem, ptr, slice};

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use rten_simd::ops::{BitOps, FloatOps};
use rten_simd::{Isa, SimdOp};
use smallvec::SmallVec;

use super::block::{BLOCK, Block, Lines, Register, Row, TILE_ROWS, TILE_WIDTH, TileRows};
use super::functions::{Function, apply};
use super::leaf::{Dense, Leaf};
use super::program::{Program, Value};
use crate::ir::DType;
use crate::mlx::backend::cpu::linux::threads::for_each_task;
use crate::mlx::backend::cpu::primitive::{Input, Output};

thread_local! {
    /// Zeroing new ones would take longer than a small kernel's work.
    static SPARE_REGISTERS: Cell<Vec<Register>> = Cell::default();
}

/// A formula with its operands, and the result that all threads write to.
pub struct Ending<'a> {
    program: &'a Program,
    leaves: Vec<Leaf<'a>>,
    result: Dense,
    size: usize,
    borrow: PhantomData<&'a mut u8>,
}

/// One thread's room for an [`Ending`].
pub struct Writer<'a> {
    ending: &'a Ending<'a>,
    /// The program's, and one for the result in its own type.
    registers: Vec<Register>,
}

impl<'a> Ending<'a> {
    pub(super) fn new(program: &'a Program, inputs: &[Input<'a>], output: Output<'a>) -> Self {
        let bytes = output.elements::<u8>();
        let size = bytes.len() / program.dtype.size();
        let result = Dense(bytes.as_mut_ptr().cast_const().cast());
        let leaf = |(input, &dtype)| Leaf::new(input, dtype, &program.dims, result);
        let leaves = inputs.iter().zip(&program.leaf_types).map(leaf).collect();
        Self { program, leaves, result, size, borrow: PhantomData }
    }

    pub fn writer(&self) -> Writer<'_> {
        let mut registers = SPARE_REGISTERS.take();
        if registers.len() <= self.program.registers {
            registers.resize(self.program.registers + 1, Register([0.0; BLOCK]));
        }
        Writer { ending: self, registers }
    }

    /// For a formula that has no product.
    pub(super) fn compute_all(&self) {
        let compute = |writer: &mut Writer, index: usize| {
            let block = Block::Run(index * BLOCK..self.size.min((index + 1) * BLOCK));
            Pass { writer, block }.dispatch();
        };
        for_each_task(
            self.size.div_ceil(BLOCK),
            BLOCK * self.program.steps.len() / 2,
            || self.writer(),
            compute,
        );
    }
}

/// The rows of a tile in one array: where they start, their distance, and how far each reaches.
type Stream = (*const u8, usize, usize);

/// Where a tile's rows will be stored, and those of an operand such as a residual. Going to memory for
/// them takes longer than the formula, unless that is begun during the product.
#[derive(Clone, Copy)]
pub struct Destination {
    result: Stream,
    operand: Option<Stream>,
}

impl Destination {
    #[inline(always)]
    pub fn prefetch<I: Isa>(&self, isa: I, rows: Range<usize>) {
        let fetch = |(start, stride, reach): Stream| {
            for row in rows.clone() {
                isa.u8().prefetch(start.wrapping_add(row * stride));
                isa.u8().prefetch(start.wrapping_add(row * stride + reach));
            }
        };
        fetch(self.result);
        if let Some(operand) = self.operand {
            fetch(operand);
        }
    }
}

impl Ending<'_> {
    fn row_length(&self) -> usize {
        self.program.dims[self.program.dims.len() - 1] as usize
    }

    pub fn destination(&self, row: usize, columns: &Range<usize>) -> Destination {
        let stream = |(array, dtype): (Dense, DType)| {
            let stride = self.row_length() * dtype.size();
            (
                array.0.wrapping_add(row * stride + columns.start * dtype.size()),
                stride,
                columns.len() * dtype.size() - 1,
            )
        };
        let operand = self.leaves.iter().find_map(|leaf| match leaf {
            Leaf::Other { dense, .. } => *dense,
            _ => None,
        });
        Destination { result: stream((self.result, self.program.dtype)), operand: operand.map(stream) }
    }
}

impl Drop for Writer<'_> {
    fn drop(&mut self) {
        SPARE_REGISTERS.set(mem::take(&mut self.registers));
    }
}

impl Writer<'_> {
    /// Where the product puts a tile's sums. int32 ones go there as their bits.
    pub fn sums(&mut self) -> &mut [Row] {
        self.registers[0].0.as_chunks_mut().0
    }

    /// Ends the formula for the sums of these `rows` and `columns`, which are along the last axis.
    ///
    /// # Safety
    ///
    /// No other thread may be at the same elements.
    pub unsafe fn finish(&mut self, rows: TileRows, columns: Range<usize>) {
        let row_length = self.ending.row_length();
        let end = match &rows {
            TileRows::Adjacent(rows) => rows.end,
            TileRows::Listed(rows) => rows.iter().max().map_or(0, |last| last + 1),
        };
        assert!(
            end * row_length <= self.ending.size && columns.len() <= TILE_WIDTH && columns.end <= row_length
        );
        let block = Block::Tile { rows, row_length, columns };
        assert!(block.height() <= TILE_ROWS);
        Pass { writer: self, block }.dispatch();
    }
}

/// The work for one block, which lies within the result.
struct Pass<'a, 'b> {
    writer: &'b mut Writer<'a>,
    block: Block<'b>,
}

impl SimdOp for Pass<'_, '_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let Self { writer: Writer { ending, registers }, block } = self;
        let Ending { program, leaves, result, .. } = ending;
        let result = result.0.cast_mut();
        let height = block.height();
        let direct = block.within(result.cast()).filter(|_| matches!(program.dtype, DType::F32 | DType::I32));
        let mut values = SmallVec::<[Lines; 16]>::new();
        let last = program.steps.len() - 1;
        let copy = Value::Computed(Function::Copy, SmallVec::from_slice(&[last]));
        let steps = program.steps.iter().map(|step| (&step.value, step.register));
        for (index, (value, register)) in steps.chain([(&copy, 0)]).enumerate() {
            // A result that no function wrote is copied to where it belongs, or to where it can be converted.
            if index > last && direct.is_none() && values[last].are_adjacent() {
                break;
            }
            let register = &mut registers[register];
            values.push(match value {
                Value::Leaf(leaf) => leaves[*leaf].lines(&block, register),
                Value::Product => Lines::adjacent(register.0.as_ptr()),
                Value::Computed(function, operands) => {
                    let operand = |at: usize| values[operands[at.min(operands.len() - 1)]];
                    let operands = [operand(0), operand(1), operand(2)];
                    let direct = direct.filter(|_| index >= last);
                    let results = direct.unwrap_or(Lines::adjacent(register.0.as_mut_ptr()));
                    // SAFETY: leaves, registers and a direct result all have the block's rows.
                    unsafe { apply(isa, *function, operands, results, height) };
                    if direct.is_some() {
                        return;
                    }
                    results
                }
            });
        }
        let len = height * TILE_WIDTH;
        // SAFETY: the last value's rows are adjacent, and are not in the last register.
        let values = unsafe { slice::from_raw_parts(values[values.len() - 1].at(0, 0), len) };
        let room = &mut registers[program.registers].0;
        // SAFETY: the block lies within the result, which has this type.
        unsafe {
            match program.dtype {
                DType::F32 | DType::I32 => store(&block, values, result.cast()),
                DType::F16 => {
                    let halves = &mut room.align_to_mut::<f16>().1[..len];
                    halves.convert_from_f32_slice(values);
                    store(&block, halves, result.cast());
                }
                DType::BF16 => {
                    let halves = &mut room.align_to_mut::<bf16>().1[..len];
                    halves.iter_mut().zip(values).for_each(|(half, &value)| *half = bf16::from_f32(value));
                    store(&block, halves, result.cast());
                }
                _ => {
                    let bytes = &mut room.align_to_mut::<u8>().1[..len];
                    wrap_to_bytes(isa, values, bytes);
                    store(&block, bytes, result);
                }
            }
        }
    }
}

#[inline(always)]
fn wrap_to_bytes<I: Isa>(isa: I, values: &[f32], bytes: &mut [u8]) {
    let floats = isa.f32();
    // In one loop, the compiler would take the bytes out of each vector one by one.
    let mut ints = [MaybeUninit::uninit(); BLOCK];
    for (ints, values) in ints.chunks_exact_mut(floats.len()).zip(values.chunks_exact(floats.len())) {
        isa.i32().store_uninit(floats.to_int_trunc(floats.load(values)), ints);
    }
    for (byte, int) in bytes.iter_mut().zip(&ints[..values.len()]) {
        // SAFETY: the values are whole vectors, each of which was just written.
        *byte = unsafe { int.assume_init() } as u8;
    }
}

/// # Safety
///
/// `values` must hold the block, and the block must lie within `result`.
#[inline(always)]
unsafe fn store<T>(block: &Block, values: &[T], result: *mut T) {
    block.for_each_run(
        #[inline(always)]
        // SAFETY: the caller vouches for both.
        |start, place, len| unsafe { ptr::copy(values.as_ptr().add(place), result.add(start), len) },
    );
}
