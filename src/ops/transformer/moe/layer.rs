//! One linear layer of all the experts, in each form that its weights may have.

use crate::mlx::{Indices, MinifloatFormat};
use crate::ops::common::UP_TO_FLOAT32;
use crate::ops::prelude::*;
use crate::ops::quant::block_weights::{BlockWeights, Blocks, check_bits, check_block_size, pad_to_multiple};
use crate::ops::quant::float_weights::MinifloatWeights;
use crate::ops::quant::nbits::BYTES;

const CUDA_PACKING: &str = "the experts' weights are laid out as CUDA's kernels pack them; export the model for \
     the CPU, or with qmoe_weights_prepacked=0";

/// The code of 1 in float8e8m0.
const UNIT_SCALE: i64 = 127;

#[derive(Clone, Copy)]
enum Weights {
    Dense(Operand<Array>),
    Integer(BlockWeights),
    /// With one more scale for each expert.
    Minifloat(MinifloatWeights, Operand<Array>),
}

#[derive(Clone, Copy)]
pub struct Layer {
    weights: Weights,
    bias: Option<Operand<Array>>,
}

/// Each token's experts.
pub struct Picks {
    pub indices: Indices,
    pub experts: i64,
    pub are_sorted: bool,
}

/// How a `QMoE` node stores its weights.
#[derive(Clone, Copy)]
pub struct Quantization {
    /// `None` for integers.
    format: Option<MinifloatFormat>,
    bits: i64,
    block_size: i64,
    /// The attribute `weights_prepacked`, which is -1 if the node does not say.
    prepacked: i64,
}

impl Quantization {
    pub fn bind(node: &mut Binder) -> Result<Self> {
        let formats = [
            ("int", None),
            ("fp4", Some(MinifloatFormat::Mxfp4)),
            ("nvfp4", Some(MinifloatFormat::Nvfp4)),
            ("fp8", Some(MinifloatFormat::Mxfp8)),
        ];
        node.ignore_attr("accuracy_level");
        Ok(Self {
            format: node.choice("quant_type", &formats)?,
            bits: node.attr_or("expert_weight_bits", 4)?,
            block_size: node.attr_or("block_size", 0)?,
            prepacked: node.attr_or("weights_prepacked", -1)?,
        })
    }

    /// The first, second or third layer, if the node has it.
    pub fn layer(&self, node: &mut Binder, number: usize) -> Result<Option<Layer>> {
        let bits = node.attr_or(&format!("fc{number}_expert_weight_bits"), self.bits)?;
        // The scales and the bias follow the codes.
        node.optional(3 * number - 1, |node, index| {
            let weights = match self.format {
                None => self.integers(node, index, 10 + number, bits)?,
                Some(format) => {
                    ensure!(number < 3, "a third layer of float weights has no scale");
                    self.minifloats(node, index, 14 + number, format)?
                }
            };
            Ok(Layer { weights, bias: node.optional_tensor(index + 2, UP_TO_FLOAT32)? })
        })
    }

    fn integers(&self, node: &mut Binder, index: usize, zero_points: usize, bits: i64) -> Result<Weights> {
        ensure!(self.prepacked != 1, CUDA_PACKING);
        let bits = if bits == 3 { bits } else { check_bits(bits)? };
        let dtype = node.dtype(0)?;
        let is_raw = self.prepacked == 0;
        // Older exports label the codes `[experts, inputs, outputs]`, as CUDA's packing does with other bytes.
        let row_bytes = move |codes: &[i64], scales: &[i64]| {
            let fits = codes.len() == 3 && scales.len() >= 2 && codes[0] == scales[0] && scales[1] > 0;
            ensure!(fits, "the scales {scales:?} do not fit weights of {codes:?}");
            ensure!(is_raw || codes[1] == scales[1], CUDA_PACKING);
            Ok(codes[1] * codes[2] / scales[1])
        };
        let known_codes = node.constant(index).map(|codes| &codes.shape);
        let known_scales = node.constant(index + 1).map(|scales| &scales.shape);
        let known_bytes =
            known_codes.zip(known_scales).map(|(codes, scales)| row_bytes(codes, scales)).transpose()?;
        let is_by_row = self.block_size <= 0 || known_scales.is_some_and(|scales| scales.len() == 2);
        let size = match known_bytes {
            _ if !is_by_row => check_block_size(self.block_size)?,
            Some(bytes @ 1..) => (bytes * 8 / bits + 31) / 32 * 32,
            // The length of a row is not known yet, so its scale is repeated for the smallest groups.
            _ => 32,
        };

        let blocks_in = move |bytes: i64| (bytes * 8 / bits + size - 1) / size;
        if let Some((bytes, scales)) = known_bytes.zip(known_scales) {
            let blocks = blocks_in(bytes);
            let fits = scales.get(2).is_none_or(|count| [1, blocks].contains(count));
            ensure!(fits, "the scales {scales:?} are not those of {blocks} blocks");
        }

        // Each preparation takes the scales, and then the codes if it has to measure them.
        let operands = |node: &mut Binder| {
            let codes = known_bytes.is_none().then(|| node.tensor(index, BYTES)).transpose()?;
            anyhow::Ok([node.tensor(index + 1, UP_TO_FLOAT32)?].into_iter().chain(codes).collect_vec())
        };
        let key = |what: &str| {
            format!("experts' {what}: {dtype}, {bits} bits by {size}, {known_bytes:?}, {is_raw}")
        };
        let by_block = move |values: &Array, x: &[Array]| {
            let blocks = blocks_in(known_bytes.map_or_else(|| row_bytes(x[1].shape(), x[0].shape()), Ok)?);
            let values = values.reshape(&[x[0].dim(0)?, x[0].dim(1)?, -1])?;
            ensure!(
                [1, blocks].contains(&values.dim(2)?),
                "the scales {} are not those of {blocks} blocks",
                x[0]
            );
            values.broadcast_to(&values.shape_with(2, blocks))
        };
        let scales = |node: &mut Binder| {
            let operands = operands(node)?;
            anyhow::Ok(node.prepared_from(&operands, key("scales"), move |x| by_block(&x[0].cast(dtype)?, x)))
        };
        let scales = [scales(node)?, scales(node)?];
        // The only zero point that 3 bits may have is the default.
        node.ignore_input(zero_points);
        let zero_points = if node.has(zero_points) && bits != 3 {
            let operands = [operands(node)?, vec![node.tensor(zero_points, BYTES)?]].concat();
            Some(node.prepared_from(&operands, key("zero points"), move |x| {
                let packed = &x[x.len() - 1];
                let count = x[0].dim(if packed.rank() == 3 { 2 } else { 1 })?;
                by_block(&packed.unpack_codes(bits, count)?.reshape(x[0].shape())?, x)
            }))
        } else {
            None
        };
        let operands = [node.tensor(index, BYTES)?, node.tensor(index + 1, UP_TO_FLOAT32)?];
        let codes = node.prepared_from(&operands, key("codes"), move |x| {
            let rows = x[0].reshape(&[x[1].dim(0)?, x[1].dim(1)?, row_bytes(x[0].shape(), x[1].shape())?])?;
            pad_to_multiple(&rows, size * bits / 8)
        });
        Ok(Weights::Integer(BlockWeights::bind(node, Blocks { codes, scales, zero_points, bits, size })))
    }

    fn minifloats(
        &self,
        node: &mut Binder,
        index: usize,
        overall: usize,
        format: MinifloatFormat,
    ) -> Result<Weights> {
        let (codes, scales) = if format == MinifloatFormat::Mxfp8 {
            ensure!(self.block_size <= 0, "float8 experts with a scale for each tile are not supported");
            node.ignore_input(index + 1);
            let float8: Types = |dtype| dtype == DType::F8E4M3FN;
            let like = node.tensor(index, float8)?;
            let ones = node.prepared(like, "unit scales", move |codes| {
                let [experts, rows, columns] = codes.dims()?;
                Array::full(
                    &[experts, rows, (columns + format.block() - 1) / format.block()],
                    DType::U8,
                    UNIT_SCALE,
                )
            });
            (node.tensor(index, float8)?, ones)
        } else {
            let scale_type = if format == MinifloatFormat::Nvfp4 { DType::F8E4M3FN } else { DType::F8E8M0 };
            ensure!(node.dtype(index + 1)? == scale_type, "the blocks' scales are not {scale_type}");
            let is_by_row = format == MinifloatFormat::Nvfp4 && self.prepacked == 1;
            let codes = node.tensor(index, BYTES)?;
            // They are labelled `[experts, inputs, outputs / 2]` in either order.
            let codes = node.prepared(codes, format!("float4 rows from rows {is_by_row}"), move |codes| {
                let [experts, inputs, pairs] = codes.dims()?;
                if is_by_row {
                    return codes.reshape(&[experts, 2 * pairs, inputs / 2]);
                }
                pad_to_multiple(&codes.unpack_codes(4, 2 * pairs)?.matrix_transpose()?, 2)?.pack_codes(4)
            });
            (codes, node.tensor(index + 1, ANY)?)
        };
        let overall = node.tensor(overall, UP_TO_FLOAT32)?;
        Ok(Weights::Minifloat(MinifloatWeights::bind(node, codes, scales, format), overall))
    }
}

impl Layer {
    /// The layer whose weights are the input at `index`, if the node has it. The bias follows them.
    pub fn dense(node: &mut Binder, index: usize) -> Result<Option<Self>> {
        let bias = node.optional_tensor(index + 1, UP_TO_FLOAT32)?;
        let weights = node.optional_tensor(index, UP_TO_FLOAT32)?;
        Ok(weights.map(|weights| Self { weights: Weights::Dense(weights), bias }))
    }

    /// `x` is `[.., 1, inputs]`, with leading axes that broadcast to the picks'.
    pub fn apply(
        &self,
        frame: &Frame,
        x: &Array,
        Picks { indices, experts, are_sorted }: &Picks,
    ) -> Result<Array> {
        let bias = frame.get(self.bias);
        let check = |leading: &[i64]| {
            let fits = leading.len() == 2
                && leading[0] == *experts
                && bias.is_none_or(|bias| bias.shape() == leading);
            ensure!(fits, "the weights and biases are not those of {experts} experts");
            Ok(())
        };
        let y = match &self.weights {
            Weights::Dense(weights) => {
                let mut weights = frame[*weights].clone();
                // Older exports label the same bytes `[experts, inputs, outputs]`.
                if let [count, inputs, outputs] = weights.dims()?
                    && inputs == x.dim(-1)?
                {
                    weights = weights.reshape(&[count, outputs, inputs])?;
                }
                check(&weights.shape()[..2])?;
                x.matmul_gathered(&weights.matrix_transpose()?, indices, *are_sorted)?
            }
            Weights::Integer(weights) => {
                check(weights.leading_shape(frame))?;
                weights.apply(frame, x, |weights, x| weights.apply_gathered(x, indices, *are_sorted))?
            }
            Weights::Minifloat(weights, overall) => {
                let matrix = weights.matrix(frame);
                check(&matrix.words.dims::<3>()?[..2])?;
                let overall = frame[*overall].reshape(&[*experts, 1, 1])?.take_rows(indices)?;
                matrix.apply_gathered(x, indices, *are_sorted)?.mul(overall)?
            }
        };
        y.affine(None, bias.map(|bias| bias.unsqueeze(1)?.take_rows(indices)).transpose()?.as_ref())
    }
}
