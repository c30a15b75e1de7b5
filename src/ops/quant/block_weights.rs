//! Weights that are quantized in blocks along each row, in the form that MLX multiplies by.
//!
//! The codes stay as ONNX Runtime stores them. MLX has groups of 32, 64 and 128 columns, so a larger
//! block repeats its scale, and blocks of 16 take two products, each over half of every group.

use crate::mlx::QuantizedMatrix;
use crate::ops::prelude::*;

const LEAST_GROUP: i64 = 32;

/// A node's operands, as ONNX Runtime lays them out.
#[derive(Clone, Copy)]
pub struct Blocks {
    /// Bytes, `[.., rows, blocks * size * bits / 8]`.
    pub codes: Operand<Array>,
    /// `[.., rows, blocks]`, twice, since each preparation takes its operands.
    pub scales: [Operand<Array>; 2],
    /// Like the scales, in any type. By default, the middle of the codes' range.
    pub zero_points: Option<Operand<Array>>,
    pub bits: i64,
    /// A multiple of 16.
    pub size: i64,
}

#[derive(Clone, Copy)]
pub struct BlockWeights {
    words: Operand<Array>,
    scales: Operand<Array>,
    biases: Operand<Array>,
    bits: i64,
    is_halved: bool,
}

pub fn check_bits(bits: i64) -> Result<i64> {
    ensure!(matches!(bits, 2 | 4 | 8), "{bits} bits are not supported");
    Ok(bits)
}

pub fn check_block_size(size: i64) -> Result<i64> {
    ensure!(
        (16..=1 << 30).contains(&size) && size.count_ones() == 1,
        "block_size = {size} is not a power of two from 16 up"
    );
    Ok(size)
}

/// Zeros after the last axis, up to a multiple of `unit`.
pub fn pad_to_multiple(x: &Array, unit: i64) -> Result<Array> {
    let missing = (-x.dim(-1)?).rem_euclid(unit);
    if missing == 0 {
        return Ok(x.clone());
    }
    let mut widths = vec![(0, 0); x.rank()];
    widths[x.rank() - 1].1 = missing;
    x.pad(&widths, 0)
}

/// One value for each block as one for each of MLX's groups, or for each half, on a new first axis.
fn by_group(values: &Array, size: i64) -> Result<Array> {
    let unit = QuantizedMatrix::group_size(size, values.dtype());
    let repeated =
        values.unsqueeze(-1)?.broadcast_to(&[values.shape(), &[size / unit]].concat())?.flatten_from(-2)?;
    if unit >= LEAST_GROUP {
        return repeated.contiguous();
    }
    let even = pad_to_multiple(&repeated, 2)?;
    even.reshape(&[&even.shape()[..even.rank() - 1], &[even.dim(-1)? / 2, 2]].concat())?
        .move_axis(-1, 0)?
        .contiguous()
}

impl BlockWeights {
    pub fn bind(node: &mut Binder, Blocks { codes, scales, zero_points, bits, size }: Blocks) -> Self {
        let words = node.prepared(codes, format!("words of {bits} bits"), move |codes| {
            pad_to_multiple(codes, LEAST_GROUP * bits / 8)?.bitcast(DType::U32)?.contiguous()
        });
        let operands = [scales[1]].into_iter().chain(zero_points).collect_vec();
        let biases =
            node.prepared_from(&operands, format!("biases of {bits} bits by {size}"), move |operands| {
                let biases = match operands {
                    [scales, zero_points] => {
                        ensure!(
                            scales.shape() == zero_points.shape(),
                            "the zero points {zero_points} do not match the scales {scales}"
                        );
                        scales.mul(zero_points.cast(scales.dtype())?)?.neg()?
                    }
                    _ => operands[0].mul(-(1 << (bits - 1)))?,
                };
                by_group(&biases, size)
            });
        let scales =
            node.prepared(scales[0], format!("scales by {size}"), move |scales| by_group(scales, size));
        Self { words, scales, biases, bits, is_halved: size % LEAST_GROUP != 0 }
    }

    /// `[.., rows]`.
    pub fn leading_shape<'a>(&self, frame: &'a Frame) -> &'a [i64] {
        let words = &frame[self.words];
        &words.shape()[..words.rank() - 1]
    }

    /// Sums `product` over the parts of the weights, each with the columns of `x` that it multiplies.
    pub fn apply(
        &self,
        frame: &Frame,
        x: &Array,
        product: impl Fn(&QuantizedMatrix, &Array) -> Result<Array>,
    ) -> Result<Array> {
        let whole = QuantizedMatrix {
            words: &frame[self.words],
            scales: &frame[self.scales],
            biases: &frame[self.biases],
            bits: self.bits,
        };
        let columns = whole.columns()?;
        let x = pad_to_multiple(x, columns.max(1))?;
        if !self.is_halved {
            return product(&whole, &x);
        }
        let half = |index: i64| {
            let ours =
                Tensor::vector(DType::Bool, (0..LEAST_GROUP).map(|column| column * 2 / LEAST_GROUP == index));
            let groups = x.reshape(&[-1, LEAST_GROUP])?.keep_where(&Array::from_tensor(&ours)?, 0)?;
            let pick = |both: &Array| both.slice_axis(0, Span::new(index, 1))?.reshape(&both.shape()[1..]);
            product(
                &QuantizedMatrix { scales: &pick(whole.scales)?, biases: &pick(whole.biases)?, ..whole },
                &groups.reshape(x.shape())?,
            )
        };
        half(0)?.add(half(1)?)
    }
}
