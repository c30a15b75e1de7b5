//! One kernel for a whole elementwise formula, which may start from a product or a convolution.
//!
//! Each operation gives a deferred array. When one of those is needed, it takes in all that it follows
//! from and that nothing else holds, and the kernel computes them together, a block at a time.

mod block;
mod ending;
mod functions;
mod leaf;
mod program;

use anyhow::Result;
use smallvec::SmallVec;

pub use self::block::{Row, TILE_ROWS, TILE_WIDTH, TileRows};
pub use self::ending::{Destination, Ending, Writer};
use self::functions::Function;
use self::program::{Program, Value};
use super::logic;
use crate::ir::{DType, Shape, shape};
use crate::mlx::Array;
use crate::mlx::array::recipe::Recipe;
use crate::mlx::backend::cpu::primitive::{Buffer, Input, Output};
use crate::mlx::ops::parameters::{Binary, Unary};

/// A loop could otherwise defer all of its iterations.
const MOST_DEPTH: usize = 32;

type Operands = SmallVec<[Array; 3]>;

/// Hands every tile of its result to the ending, as float32 or int32.
type Tiles = Box<dyn Fn(&[Input], &Ending) + Send + Sync>;

enum Operation {
    Elementwise { function: Function, operands: Operands, depth: usize },
    Product { tiles: Tiles, operands: Operands },
}

/// The operations of one kernel, gathered from its result back.
#[derive(Default)]
struct Formula {
    /// The arrays that the operations read and do not compute, each once, and their places in `values`.
    leaves: Vec<(Array, usize)>,
    values: Vec<(Value, DType)>,
    product: Option<(Tiles, Operands)>,
}

impl Formula {
    fn place_of(&mut self, operand: Array) -> usize {
        if let Some(&(_, place)) = self.leaves.iter().find(|(leaf, _)| leaf.is_same(&operand)) {
            return place;
        }
        let place = self.values.len();
        self.values.push((Value::Leaf(0), operand.dtype()));
        self.leaves.push((operand, place));
        place
    }

    fn take_in(&mut self, place: usize, operation: Operation) {
        self.values[place].0 = match operation {
            Operation::Elementwise { function, operands, .. } => Value::Computed(
                function,
                operands.into_iter().map(|operand| self.place_of(operand)).collect(),
            ),
            Operation::Product { tiles, operands } => {
                self.product = Some((tiles, operands));
                Value::Product
            }
        };
    }

    /// A leaf that only this formula reads, and that it would compute no more than once.
    fn next_operation(&mut self, dims: &[i64]) -> Option<(usize, Operation)> {
        let fits = |operation: &Operation| {
            self.product.is_none() || matches!(operation, Operation::Elementwise { .. })
        };
        let index = self.leaves.iter().position(|(leaf, _)| {
            leaf.is_unshared() && leaf.shape() == dims && leaf.with_recipe(fits) == Some(true)
        })?;
        let (leaf, place) = self.leaves.swap_remove(index);
        Some((place, leaf.into_recipe()?))
    }
}

impl Recipe for Operation {
    fn build(self: Box<Self>, dims: &[i64], dtype: DType) -> Result<Array> {
        let mut formula = Formula { values: vec![(Value::Product, dtype)], ..Formula::default() };
        formula.take_in(0, *self);
        while let Some((place, operation)) = formula.next_operation(dims) {
            formula.take_in(place, operation);
        }
        let Formula { leaves, mut values, product } = formula;
        for (index, &(_, place)) in leaves.iter().enumerate() {
            values[place].0 = Value::Leaf(index);
        }
        let program = Program::new(values, dims, leaves.iter().map(|(leaf, _)| leaf.dtype()).collect());
        let (tiles, factors) = product.unzip();
        let inputs: Vec<_> = leaves.iter().map(|(leaf, _)| leaf).chain(factors.iter().flatten()).collect();
        // A product may start over, so it leaves its operands as they are.
        let buffer = if tiles.is_some() { Buffer::Fresh } else { Buffer::Reused };
        let kernel = move |inputs: &[Input], output: Output| {
            let (leaves, factors) = inputs.split_at(program.leaf_types.len());
            let ending = Ending::new(&program, leaves, output);
            match &tiles {
                Some(tiles) => tiles(factors, &ending),
                None => ending.compute_all(),
            }
        };
        Array::on_cpu_uncounted(&inputs, dims, dtype, buffer, Box::new(kernel))
    }
}

/// A float32 or int32 array whose tiles `tiles` computes from operands of any strides.
pub fn product(
    operands: &[&Array],
    dims: &[i64],
    dtype: DType,
    tiles: impl Fn(&[Input], &Ending) + Send + Sync + 'static,
) -> Result<Array> {
    operands.iter().for_each(|operand| _ = operand.raw());
    let operands = operands.iter().copied().cloned().collect();
    Array::deferred_kernel(dims, dtype, &[], Operation::Product { tiles: Box::new(tiles), operands })
}

fn depth_of(array: &Array) -> usize {
    let depth = |operation: &Operation| match operation {
        Operation::Elementwise { depth, .. } => *depth,
        Operation::Product { .. } => 0,
    };
    // A formula may be behind a transpose.
    array.untransposed().0.with_recipe(depth).unwrap_or(0)
}

fn defer(function: Function, operands: &[&Array], dtype: DType) -> Option<Result<Array>> {
    let dims = operands.iter().try_fold(Shape::new(), |all, one| shape::broadcast(&all, one.shape())).ok()?;
    if dims.contains(&0) || !operands.iter().all(|operand| leaf::can_read(operand.dtype())) {
        return None;
    }
    let is_lone_logic = |operand: &&Array| operand.dtype() == DType::Bool && !operand.is_unbuilt();
    if dtype == DType::Bool && operands.iter().all(is_lone_logic) {
        return match function {
            Function::Unary(Unary::Not) => logic::not(operands[0]),
            Function::Binary(function) => logic::binary(function, operands[0], operands[1]),
            _ => None,
        };
    }
    let mut depth = 1;
    for operand in operands {
        operand.assert_in_scope();
        if depth_of(operand) == MOST_DEPTH {
            operand.raw();
        }
        depth = depth.max(1 + depth_of(operand));
    }
    let operation =
        Operation::Elementwise { function, operands: operands.iter().copied().cloned().collect(), depth };
    Some(Array::deferred_kernel(&dims, dtype, operands, operation))
}

/// The type that MLX gives the two, if float32 arithmetic that is then rounded to it gives MLX's result.
fn common_float(a: &Array, b: &Array) -> Option<DType> {
    if a.dtype() == DType::F32 || b.dtype() == DType::F32 {
        return Some(DType::F32);
    }
    (a.dtype().is_half() && a.dtype() == b.dtype()).then_some(a.dtype())
}

fn common_bool(a: &Array, b: &Array) -> Option<DType> {
    (a.dtype() == DType::Bool && b.dtype() == DType::Bool).then_some(DType::Bool)
}

pub fn unary(function: Unary, x: &Array) -> Option<Result<Array>> {
    let dtype = if matches!(function, Unary::Not) { common_bool(x, x) } else { common_float(x, x) }?;
    defer(Function::Unary(function), &[x], dtype)
}

pub fn binary(function: Binary, a: &Array, b: &Array) -> Option<Result<Array>> {
    use Binary::*;
    let dtype = match function {
        Add | Sub | Mul | Div | Power | Maximum | Minimum => common_float(a, b),
        Less | LessEqual | Greater | GreaterEqual => common_float(a, b).and(Some(DType::Bool)),
        Equal | NotEqual => common_float(a, b).and(Some(DType::Bool)).or(common_bool(a, b)),
        And | Or => common_bool(a, b),
    }?;
    defer(Function::Binary(function), &[a, b], dtype)
}

pub fn select(condition: &Array, a: &Array, b: &Array) -> Option<Result<Array>> {
    common_bool(condition, condition)?;
    defer(Function::Select, &[condition, a, b], common_float(a, b).or(common_bool(a, b))?)
}

pub fn cast(x: &Array, dtype: DType) -> Option<Result<Array>> {
    let is_exact = x.dtype().is_float() || x.dtype().size() <= 2;
    let function = match dtype {
        DType::F32 => Function::Copy,
        DType::F16 | DType::BF16 if is_exact => Function::Copy,
        DType::U8 | DType::I8 if x.dtype().is_float() => Function::Copy,
        DType::Bool if x.dtype().is_float() => Function::IsNonzero,
        _ => return None,
    };
    defer(function, &[x], dtype)
}

pub fn gelu(x: &Array) -> Option<Result<Array>> {
    defer(Function::Gelu, &[x], common_float(x, x)?)
}

pub fn leaky_relu(x: &Array, slope: &Array) -> Option<Result<Array>> {
    defer(Function::LeakyRelu, &[x, slope], common_float(x, slope)?)
}

/// Float32 `x`, rounded to even, moved by `zero` and saturated to `to`, but still in float32.
pub fn saturate(x: &Array, zero: &Array, to: DType) -> Option<Result<Array>> {
    let (least, most) = to.extremes();
    defer(Function::Saturate([least, most].map(|bound| bound.to_f64() as f32)), &[x, zero], DType::F32)
}
