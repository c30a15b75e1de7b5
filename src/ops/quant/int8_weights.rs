//! Constant matrices of 8-bit weights, in the form that MLX multiplies without expanding them.

use super::block_weights::{BlockWeights, Blocks};
use crate::mlx::Offset;
use crate::ops::nn::window::channels_last;
use crate::ops::prelude::*;

pub const BYTE: Types = |dtype| matches!(dtype, DType::U8 | DType::I8);

/// How the columns of a matrix of weights are stored.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    Columns,
    Rows,
    /// As a convolution's `[outputs, channels, window...]`, for patches whose channels are last.
    Kernels,
}

impl Layout {
    pub fn transposed_if(is_transposed: bool) -> Self {
        if is_transposed { Self::Rows } else { Self::Columns }
    }
}

/// Which of a node's inputs make up a matrix of weights.
#[derive(Clone, Copy)]
pub struct WeightInputs {
    pub values: usize,
    /// One for all columns or one for each. The node need not have it.
    pub zero: usize,
    /// Likewise. Without it, each weight stands for its distance from the zero point.
    pub scale: Option<usize>,
    pub layout: Layout,
}

impl WeightInputs {
    pub fn unscaled(values: usize, zero: usize) -> Self {
        Self { values, zero, scale: None, layout: Layout::Columns }
    }

    /// The numbers of rows and columns, if the inputs are constants that [`Int8Weights`] can hold.
    pub fn dims(self, node: &Binder) -> Option<[i64; 2]> {
        let values = node.constant(self.values)?;
        let (depth, width) = match (self.layout, &*values.shape) {
            _ if values.size() == 0 => return None,
            (Layout::Columns, &[depth, width]) | (Layout::Rows, &[width, depth]) => (depth, width),
            (Layout::Kernels, &[width, _, _, ..]) => (values.size() as i64 / width, width),
            _ => return None,
        };
        let fits = |index| {
            node.constant(index).is_some_and(|given| match *given.shape {
                [] | [1] => true,
                [count] | [1, count] => count == width,
                _ => false,
            })
        };
        let zero_fits =
            !node.has(self.zero) || fits(self.zero) && node.dtype(self.zero).ok()? == values.dtype;
        (BYTE(values.dtype) && zero_fits && self.scale.is_none_or(fits)).then_some([depth, width])
    }
}

/// The right operand of a product whose 8-bit weights are constant, and that is computed in floats.
#[derive(Clone, Copy)]
pub struct Int8Weights {
    blocks: BlockWeights,
    depth: i64,
    width: i64,
}

/// MLX's codes are unsigned, so signed ones and their zero points move up by half of the range.
fn unsigned(x: &Array) -> Result<Array> {
    if x.dtype() == DType::I8 { x.bitcast(DType::U8)?.add(128) } else { Ok(x.clone()) }
}

impl Int8Weights {
    pub fn bind(node: &mut Binder, inputs: WeightInputs) -> Result<Self> {
        let [depth, width] = inputs.dims(node).context("the weights are not a constant 8-bit matrix")?;
        let size = [128, 64].into_iter().find(|size| depth % size == 0).unwrap_or(32);
        let count = (depth + size - 1) / size;
        let by_block = move |x: &Array| x.reshape(&[-1, 1])?.broadcast_to(&[width, count]);

        let mut scale = || {
            let given = match inputs.scale {
                Some(index) => node.tensor(index, FLOAT)?,
                None => node.literal(Tensor::scalar(DType::F32, 1))?,
            };
            let key = format!("float32, as {width} by {count}");
            anyhow::Ok(node.prepared(given, key, move |x| by_block(&x.cast(DType::F32)?)))
        };
        let scales = [scale()?, scale()?];

        let zero = match node.optional_tensor(inputs.zero, BYTE)? {
            Some(given) => given,
            None => node.literal(Tensor::scalar(node.dtype(inputs.values)?, 0))?,
        };
        let zero =
            node.prepared(zero, format!("unsigned, as {width} by {count}"), move |x| by_block(&unsigned(x)?));

        let codes = node.tensor(inputs.values, BYTE)?;
        let codes = match inputs.layout {
            Layout::Columns => node.prepared(codes, "unsigned rows", |x| unsigned(x)?.matrix_transpose()),
            Layout::Rows => node.prepared(codes, "unsigned", unsigned),
            Layout::Kernels => {
                node.prepared(codes, "unsigned patches", |x| channels_last(&unsigned(x)?)?.flatten_from(1))
            }
        };
        let blocks =
            BlockWeights::bind(node, Blocks { codes, scales, zero_points: Some(zero), bits: 8, size });
        Ok(Self { blocks, depth, width })
    }

    /// The shape of the product with `x`.
    fn product_shape(&self, x: &Array) -> Result<Shape> {
        let depth = self.depth;
        ensure!(x.rank() > 0 && x.dim(-1)? == depth, "cannot multiply {x} by {depth} rows of weights");
        Ok(x.shape_with(x.rank() - 1, self.width))
    }

    /// `x @ weights` for floats, in float32.
    pub fn multiply(&self, frame: &Frame, x: &Array) -> Result<Array> {
        let dims = self.product_shape(x)?;
        if x.size() == 0 {
            return Array::full(&dims, DType::F32, 0);
        }
        let rows = x.cast(DType::F32)?.reshape(&[-1, self.depth])?;
        self.blocks.apply(frame, &rows, |weights, rows| weights.apply(rows))?.reshape(&dims)
    }

    /// `(x * scale) @ weights` in float32. Without any scales, sums are exact until they pass 2^24.
    pub fn multiply_codes(&self, frame: &Frame, x: &Offset, scale: Option<&Array>) -> Result<Array> {
        self.product_shape(x.values())?;
        let floats = match scale {
            Some(scale) => x.scaled(scale)?,
            None => x.floats()?,
        };
        self.multiply(frame, &floats)
    }

    /// `x @ weights` in int32, for weights that have no scale and at most [`Offset::MOST_DIGIT_TERMS`] rows.
    pub fn multiply_exactly(&self, frame: &Frame, x: &Offset) -> Result<Array> {
        self.product_shape(x.values())?;
        x.matmul_by_digits(|digits| self.multiply(frame, digits))
    }
}
