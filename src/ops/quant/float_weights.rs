//! Products with weights that are 4-bit or 8-bit floats, with a scale for each block.

use super::block_weights::{check_block_size, pad_to_multiple};
use super::nbits::{BYTES, linear, project};
use crate::ir::minifloat;
use crate::mlx::{CodedMatrix, MinifloatFormat, MinifloatMatrix, fused};
use crate::ops::common::{MICROSOFT, UP_TO_FLOAT32, positive};
use crate::ops::prelude::*;

pub const OPERATORS: &[Operator] = &[
    op("MatMulBnb4", 1.., matmul_bnb4).domain(MICROSOFT),
    op("MatMulBlockQuantizedFp4Weight", 1.., matmul_fp4).domain(MICROSOFT),
    op("MatMulBlockQuantizedFp8Weight", 1.., matmul_fp8).domain(MICROSOFT),
];

/// The magnitudes of bitsandbytes' 4-bit floats, in 192nds. The fourth bit is the sign.
const BNB_FP4: [f32; 8] = [0.0, 1.0, 128.0, 192.0, 64.0, 96.0, 32.0, 48.0];

/// NormalFloat: quantiles of the normal distribution.
const BNB_NF4: [f32; 16] = [
    -1.0,
    -0.696_192_8,
    -0.525_073_05,
    -0.394_917_5,
    -0.284_441_38,
    -0.184_773_43,
    -0.091_050_036,
    0.0,
    0.079_580_3,
    0.160_930_2,
    0.246_112_3,
    0.337_915_24,
    0.440_709_83,
    0.562_617,
    0.722_956_84,
    1.0,
];

/// Weights in one of MLX's own formats.
#[derive(Clone, Copy)]
pub struct MinifloatWeights {
    words: Operand<Array>,
    scales: Operand<Array>,
    format: MinifloatFormat,
}

impl MinifloatWeights {
    /// `codes` are bytes, `[.., rows, columns * bits / 8]`, and `scales` are `[.., rows, blocks]`.
    pub fn bind(
        node: &mut Binder,
        codes: Operand<Array>,
        scales: Operand<Array>,
        format: MinifloatFormat,
    ) -> Self {
        let words = node.prepared(codes, format!("words of {format:?}"), move |codes| {
            pad_to_multiple(codes, MinifloatFormat::ROW_UNIT * format.bits() / 8)?
                .bitcast(DType::U32)?
                .contiguous()
        });
        let scales = node.prepared(scales, format!("scales of {format:?}"), move |scales| {
            pad_to_multiple(scales, MinifloatFormat::ROW_UNIT / format.block())?.contiguous()
        });
        Self { words, scales, format }
    }

    pub fn matrix<'a>(&self, frame: &'a Frame) -> MinifloatMatrix<'a> {
        MinifloatMatrix { words: &frame[self.words], scales: &frame[self.scales], format: self.format }
    }
}

/// The operands of a [`CodedMatrix`].
#[derive(Clone, Copy)]
struct CodedWeights {
    bytes: Operand<Array>,
    table: Operand<Array>,
    scales: Operand<Array>,
    block: i64,
}

impl CodedWeights {
    fn matrix(&self, frame: &Frame) -> CodedMatrix {
        CodedMatrix {
            bytes: frame[self.bytes].clone(),
            table: frame[self.table].clone(),
            scales: frame[self.scales].clone(),
            block: self.block,
        }
    }
}

/// For each byte, the `value` of its bits from each of `shifts` up.
fn byte_table(node: &mut Binder, shifts: &[u8], value: impl Fn(u8) -> f64) -> Result<Operand<Array>> {
    let values = (0..=u8::MAX).cartesian_product(shifts).map(|(byte, shift)| value(byte >> shift));
    node.literal(Tensor::new(DType::F32, &[256, shifts.len() as i64], values)?)
}

fn matmul_bnb4(node: &mut Binder) -> Bound {
    let rows = positive(node, "N")?;
    let columns = positive(node, "K")?;
    let size = check_block_size(node.attr("block_size")?)?;
    let is_normal_float: bool = node.attr("quant_type")?;
    let is_transposed = node.attr_or("transB", true)?;
    node.ignore_attr("training_mode");
    let value = |code: u8| match usize::from(code & 15) {
        code if is_normal_float => f64::from(BNB_NF4[code]),
        code => f64::from(BNB_FP4[code & 7] / if code < 8 { 192.0 } else { -192.0 }),
    };

    // The first code of a byte is in its high bits. Rows of an odd length get a byte for each code.
    let is_even = columns % 2 == 0;
    let table = byte_table(node, if is_even { &[4, 0] } else { &[0] }, value)?;
    let bytes = node.tensor(1, BYTES)?;
    let bytes = node.prepared(bytes, format!("{rows} rows of {columns} codes"), move |bytes| {
        ensure!(bytes.size() as i64 == (rows * columns + 1) / 2, "{bytes} is not {rows} by {columns} codes");
        if is_even {
            return bytes.reshape(&[rows, columns / 2]);
        }
        let column = bytes.reshape(&[-1, 1])?;
        let codes = Array::concat(&[&column.div(16)?, &column], 1)?.reshape(&[-1])?;
        codes.slice_axis(0, Span::new(0, rows * columns))?.reshape(&[rows, columns])
    });
    // Blocks run on from one row into the next, so they are cut until they divide a row.
    let block = size.min(1 << columns.trailing_zeros());
    let scales = node.tensor(2, UP_TO_FLOAT32)?;
    let scales = node.prepared(scales, format!("{rows} by {columns} in blocks of {size}"), move |scales| {
        let count = (rows * columns + size - 1) / size;
        ensure!(scales.size() as i64 == count, "absmax {scales} does not have {count} elements");
        let cut = scales.widen()?.reshape(&[count])?.repeat_axis(0, 1, size / block)?;
        cut.slice_axis(0, Span::new(0, rows * columns / block))?
            .reshape(&[rows, columns / block])?
            .contiguous()
    });
    let weights = CodedWeights { bytes, table, scales, block };
    if is_transposed {
        return linear(node, [rows, columns], 3, move |frame, x| weights.matrix(frame).apply(x));
    }
    linear(node, [columns, rows], 3, move |frame, x| {
        x.matmul(&weights.matrix(frame).expand(Span::new(0, rows))?.cast(x.dtype())?)
    })
}

/// Ends a binding with `product` of input 0 and the weights in input 1, whose bytes hold `per_byte` each.
fn sized_by_weights(
    node: &mut Binder,
    per_byte: i64,
    bias: usize,
    product: impl Fn(&Frame, &Array) -> Result<Array> + 'static,
) -> Bound {
    let x = node.tensor(0, UP_TO_FLOAT32)?;
    let known = node.constant(1).map(|weights| weights.shape.clone());
    let given = if known.is_none() { Some(node.shape(1)?) } else { None };
    let bias = node.optional_tensor(bias, UP_TO_FLOAT32)?;
    node.computes(move |frame| {
        let Some(&[rows, width]) = frame.get(given).or(known.as_ref()).map(Shape::as_slice) else {
            bail!("the weights are not a matrix")
        };
        project(&frame[x], [rows, width * per_byte], frame.get(bias), |x| product(frame, x))
    })
}

fn matmul_fp4(node: &mut Binder) -> Bound {
    let block =
        if node.optional_attr::<i64>("block_size")?.is_some() { positive(node, "block_size")? } else { 16 };
    let bytes = node.tensor(1, BYTES)?;
    let scales = node.tensor(2, BYTES)?;
    let overall = node.tensor(3, UP_TO_FLOAT32)?;
    // The activations are not quantized.
    node.ignore_input(4);
    if block == MinifloatFormat::Nvfp4.block() {
        let weights = MinifloatWeights::bind(node, bytes, scales, MinifloatFormat::Nvfp4);
        return sized_by_weights(node, 2, 5, move |frame, x| {
            weights.matrix(frame).apply(x)?.mul(frame[overall].reshape(&[])?)
        });
    }
    let table = byte_table(node, &[0, 4], |code| minifloat::decode(DType::F4E2M1, code & 15))?;
    let scales = node.prepared_from(&[scales, overall], "decoded and scaled", |x| {
        x[0].decode(DType::F8E4M3FN, DType::F32)?.mul(x[1].reshape(&[])?)
    });
    let weights = CodedWeights { bytes, table, scales, block };
    sized_by_weights(node, 2, 5, move |frame, x| weights.matrix(frame).apply(x))
}

/// The nearest multiples of `scale` that float8e4m3fn has, in float32. Unlike the codes, they need no table.
fn rounded_to_float8(x: &Array, scale: &Array) -> Result<Array> {
    fused([x, scale], |x| {
        let values = x[0].widen()?.div(&x[1])?.clip(-448, 448)?;
        let magnitudes = values.abs()?;
        // There are eight values from each power of two to the next, and as many below the least.
        let mut spacing = Array::scalar(DType::F32, 2f32.powi(-9))?;
        for exponent in -5..=8 {
            spacing = spacing.keep_where(&magnitudes.less(2f32.powi(exponent))?, 2f32.powi(exponent - 3))?;
        }
        values.div(&spacing)?.round()?.mul(&spacing)?.mul(&x[1])
    })
}

fn matmul_fp8(node: &mut Binder) -> Bound {
    let block =
        if node.optional_attr::<i64>("block_size")?.is_some() { positive(node, "block_size")? } else { 128 };
    let weights = CodedWeights {
        bytes: node.tensor(1, |dtype| dtype == DType::F8E4M3FN)?,
        table: byte_table(node, &[0], |code| minifloat::decode(DType::F8E4M3FN, code))?,
        scales: node.tensor(2, |dtype| dtype == DType::F32)?,
        block,
    };
    let activation_scale = node.optional_tensor(3, |dtype| dtype == DType::F32)?;
    sized_by_weights(node, 1, 4, move |frame, x| {
        let Some(scale) = frame.get(activation_scale) else { return weights.matrix(frame).apply(x) };
        weights.matrix(frame).apply(&rounded_to_float8(x, &scale.reshape(&[])?)?)
    })
}
