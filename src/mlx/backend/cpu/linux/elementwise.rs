//! Elementwise functions, in place where an operand is not needed again.

use std::hint::select_unpredictable;
use std::mem::MaybeUninit;

use anyhow::Result;
use half::f16;
use half::slice::HalfFloatSliceExt;
use itertools::izip;
use rten_simd::SimdUnaryOp;
use rten_vecmath::{Cos, Erf, Exp, Gelu, Sigmoid, Sin, Tanh};

use super::threads::{for_each_part, vectorized};
use super::view::View;
use super::{fit_float32, write};
use crate::ir::{DType, Shape, shape};
use crate::mlx::Array;
use crate::mlx::backend::cpu::primitive::{Buffer, Input, Plain};
use crate::mlx::ops::parameters::{Binary, Unary};

/// Below this size MLX's own arithmetic is as quick.
const LEAST_SIZE: usize = 256;

/// Elements at a time, so that gathered operands stay in the first-level cache.
const BLOCK: usize = 2048;

/// Gives an operand's elements for one block of the result after another.
struct Reader<'a, T>(View<'a, T>, Vec<T>);

impl<'a, T: Plain> Reader<'a, T> {
    fn new(input: &Input<'a>, dims: &[i64]) -> Self {
        Self(View::of(input).broadcast(dims).merged(), Vec::new())
    }

    fn block<R>(&mut self, start: usize, results: &[MaybeUninit<R>]) -> &[T] {
        if !self.0.is_in_result() {
            return self.0.run(start, results.len(), &mut self.1);
        }
        self.1.clear();
        // SAFETY: the result has this operand's type, and holds its elements until they are overwritten.
        self.1.extend_from_slice(unsafe { results.align_to().1 });
        &self.1
    }
}

/// `kernel!`'s counterpart: computes each block of `results` from the same block of each operand.
macro_rules! blockwise {
    ($dims:expr, $dtype:expr, |$results:ident: $result:ty $(, $operand:ident: $type:ty)*| $body:expr) => {{
        let dims = Shape::from_slice($dims);
        Array::on_cpu_strided(&[$($operand),*], &dims.clone(), $dtype, Buffer::Reused, move |inputs, output| {
            for_each_part(output.elements::<$result>(), 1, 1, |first, part| {
                let [$($operand),*] = inputs else { unreachable!("one input for each name") };
                $(let mut $operand = Reader::<$type>::new($operand, &dims);)*
                for (start, $results) in (first..).step_by(BLOCK).zip(part.chunks_mut(BLOCK)) {
                    $(let $operand = $operand.block(start, $results);)*
                    vectorized!($body);
                }
            })
        })
    }};
}

/// The result's shape, if it is worth a kernel of ours.
fn large(operands: &[&Array]) -> Option<Shape> {
    let dims = operands.iter().try_fold(Shape::new(), |all, one| shape::broadcast(&all, one.shape())).ok()?;
    (shape::element_count(&dims).ok()? >= LEAST_SIZE).then_some(dims)
}

fn map(x: &Array, function: impl SimdUnaryOp<f32> + Send + Sync + 'static) -> Result<Array> {
    Array::in_float32([x], |[x]| {
        blockwise!(x.shape(), DType::F32, |results: f32, x: f32| _ = function.map(x, results))
    })
}

pub fn unary(function: Unary, x: &Array) -> Option<Result<Array>> {
    if !fit_float32([x]) {
        return None;
    }
    let dims = large(&[x])?;
    macro_rules! each {
        ($function:expr) => {
            Array::in_float32([x], |[x]| {
                blockwise!(&dims, DType::F32, |results: f32, x: f32| write(
                    results,
                    x.iter().copied().map($function)
                ))
            })
        };
    }
    // The library gives zero the wrong sign.
    macro_rules! odd {
        ($function:expr) => {
            Array::in_float32([x], |[x]| {
                blockwise!(&dims, DType::F32, |results: f32, x: f32| {
                    izip!($function.map(x, results), x)
                        .for_each(|(y, &x)| *y = select_unpredictable(x == 0.0, x, *y))
                })
            })
        };
    }
    Some(match function {
        Unary::Cos => map(x, Cos::new()),
        Unary::Erf => map(x, Erf {}),
        Unary::Exp => map(x, Exp {}),
        Unary::Round => each!(f32::round_ties_even),
        Unary::Sigmoid => map(x, Sigmoid {}),
        Unary::Sin => odd!(Sin::new()),
        Unary::Square => each!(|x| x * x),
        Unary::Tanh => odd!(Tanh {}),
    })
}

pub fn gelu(x: &Array) -> Option<Result<Array>> {
    fit_float32([x]).then(|| Array::in_memory_order([x], |[x]| map(x, Gelu {})))
}

pub fn gated_silu(gate: &Array, value: &Array) -> Option<Result<Array>> {
    if large(&[gate, value]).is_none() || !fit_float32([gate, value]) {
        return None;
    }
    let kernel = |[gate, value]: [&Array; 2]| {
        let dims = shape::broadcast(gate.shape(), value.shape())?;
        blockwise!(&dims, DType::F32, |results: f32, gate: f32, value: f32| {
            izip!(Sigmoid {}.map(gate, results), gate, value)
                .for_each(|(y, gate, value)| *y = *y * gate * value)
        })
    };
    Some(Array::in_memory_order([gate, value], |operands| Array::in_float32(operands, kernel)))
}

pub fn leaky_relu(x: &Array, alpha: f32) -> Option<Result<Array>> {
    if large(&[x]).is_none() || x.dtype() != DType::F32 {
        return None;
    }
    Some(Array::in_memory_order([x], |[x]| {
        blockwise!(x.shape(), DType::F32, |results: f32, x: f32| {
            write(results, x.iter().map(|&x| select_unpredictable(x < 0.0, x * alpha, x)))
        })
    }))
}

/// The type that MLX gives the two, if float32 arithmetic that is then rounded to it gives MLX's result.
fn common_float(a: &Array, b: &Array) -> Option<DType> {
    match [a.dtype(), b.dtype()] {
        [DType::F16, DType::F16] => Some(DType::F16),
        dtypes => (dtypes.contains(&DType::F32) && !dtypes.contains(&DType::F64)).then_some(DType::F32),
    }
}

fn promoted(
    operands: [&Array; 2],
    dtype: DType,
    f: impl FnOnce(&Array, &Array) -> Result<Array>,
) -> Result<Array> {
    let result = f(&operands[0].cast(DType::F32)?, &operands[1].cast(DType::F32)?)?;
    if result.dtype() == DType::Bool { Ok(result) } else { result.cast(dtype) }
}

pub fn binary(function: Binary, a: &Array, b: &Array) -> Option<Result<Array>> {
    let dtype = common_float(a, b)?;
    let dims = large(&[a, b])?;
    macro_rules! pairs {
        ($dtype:ident $type:ty, $function:expr) => {
            promoted([a, b], dtype, |a, b| {
                blockwise!(&dims, DType::$dtype, |results: $type, a: f32, b: f32| {
                    write(results, a.iter().copied().zip(b.iter().copied()).map($function))
                })
            })
        };
    }
    Some(match function {
        Binary::Add => pairs!(F32 f32, |(a, b)| a + b),
        Binary::Sub => pairs!(F32 f32, |(a, b)| a - b),
        Binary::Mul => pairs!(F32 f32, |(a, b)| a * b),
        Binary::Div => pairs!(F32 f32, |(a, b)| a / b),
        Binary::Maximum => pairs!(F32 f32, |(a, b)| maximum(a, b)),
        Binary::Minimum => pairs!(F32 f32, |(a, b)| select_unpredictable((a < b) | a.is_nan(), a, b)),
        Binary::Equal => pairs!(Bool u8, |(a, b)| u8::from(a == b)),
        Binary::Less => pairs!(Bool u8, |(a, b)| u8::from(a < b)),
        Binary::Greater => pairs!(Bool u8, |(a, b)| u8::from(a > b)),
    })
}

/// NaN wins, unlike in `f32::max`.
#[inline(always)]
pub fn maximum(a: f32, b: f32) -> f32 {
    select_unpredictable((a > b) | a.is_nan(), a, b)
}

pub fn select(condition: &Array, a: &Array, b: &Array) -> Option<Result<Array>> {
    let dtype = common_float(a, b)?;
    if condition.dtype() != DType::Bool {
        return None;
    }
    let dims = large(&[condition, a, b])?;
    Some(promoted([a, b], dtype, |a, b| {
        blockwise!(&dims, DType::F32, |results: f32, condition: u8, a: f32, b: f32| {
            write(
                results,
                izip!(condition, a, b).map(|(&keep, &a, &b)| select_unpredictable(keep != 0, a, b)),
            )
        })
    }))
}

pub fn cast(x: &Array, dtype: DType) -> Option<Result<Array>> {
    let dims = large(&[x])?;
    macro_rules! integers {
        ($type:ty) => {
            blockwise!(&dims, dtype, |results: f32, x: $type| write(results, x.iter().map(|&x| x as f32)))
        };
    }
    Some(match (x.dtype(), dtype) {
        (DType::U8, DType::F32) => integers!(u8),
        (DType::I8, DType::F32) => integers!(i8),
        (DType::I32, DType::F32) => integers!(i32),
        (DType::F16, DType::F32) => blockwise!(&dims, dtype, |results: f32, x: f16| {
            let mut wide = [0.0; BLOCK];
            x.convert_to_f32_slice(&mut wide[..x.len()]);
            write(results, wide.iter().copied())
        }),
        (DType::F32, DType::F16) => blockwise!(&dims, dtype, |results: f16, x: f32| {
            let mut narrow = [f16::ZERO; BLOCK];
            narrow[..x.len()].convert_from_f32_slice(x);
            write(results, narrow.iter().copied())
        }),
        _ => return None,
    })
}
