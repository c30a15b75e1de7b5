//! Mixtures of experts, on MLX's gathered products: each token meets only the experts that it picks.

use crate::mlx::{Indices, fused};
use crate::ops::common::{MICROSOFT, UP_TO_FLOAT32, positive};
use crate::ops::nn::activation::tanh_gelu;
use crate::ops::prelude::*;
use crate::ops::quant::block_weights::{BlockWeights, Blocks, check_bits, check_block_size};

pub const OPERATORS: &[Operator] = &[
    op("MoE", 1.., moe).domain(MICROSOFT).limits("No sparse mixer"),
    op("QMoE", 1.., quantized_moe).domain(MICROSOFT).limits(
        "No sparse mixer; integer weights of 2, 4 or 8 bits, not prepacked, and constant unless in blocks",
    ),
];

/// From this many picks on, sorting them by expert lets MLX read each expert's weights once.
const LEAST_SORTED_PICKS: usize = 64;

#[derive(Clone, Copy)]
enum Weights {
    Dense(Operand<Array>),
    Quantized(BlockWeights),
}

/// A linear layer for each expert.
#[derive(Clone, Copy)]
struct Layer {
    weights: Weights,
    bias: Option<Operand<Array>>,
}

/// Each token's experts.
struct Picks {
    indices: Indices,
    experts: i64,
    are_sorted: bool,
}

impl Layer {
    /// `x` is `[.., 1, inputs]`, with leading axes that broadcast to the picks'.
    fn apply(
        &self,
        frame: &Frame,
        x: &Array,
        Picks { indices, experts, are_sorted }: &Picks,
    ) -> Result<Array> {
        let leading = match &self.weights {
            Weights::Dense(weights) => &frame[*weights].dims::<3>()?[..2],
            Weights::Quantized(weights) => weights.leading_shape(frame),
        };
        let bias = frame.get(self.bias);
        let fits =
            leading.len() == 2 && leading[0] == *experts && bias.is_none_or(|bias| bias.shape() == leading);
        ensure!(fits, "the weights and biases are not those of {experts} experts");
        let y = match &self.weights {
            Weights::Dense(weights) => {
                x.matmul_gathered(&frame[*weights].matrix_transpose()?, indices, *are_sorted)
            }
            Weights::Quantized(weights) => {
                weights.apply(frame, x, |weights, x| weights.apply_gathered(x, indices, *are_sorted))
            }
        }?;
        y.affine(None, bias.map(|bias| bias.unsqueeze(1)?.take_rows(indices)).transpose()?.as_ref())
    }
}

#[derive(Clone, Copy, PartialEq)]
enum ExpertActivation {
    Relu,
    SquaredRelu,
    Gelu,
    Silu,
    Identity,
    GeGlu,
    SwiGlu,
}

/// What happens between an expert's layers.
#[derive(Clone, Copy)]
struct Gating {
    activation: ExpertActivation,
    /// 1 if the first layer's outputs alternate between gate and value, 2 if the gates come first.
    fusion: i64,
    /// SwiGLU's alpha, beta and limit.
    parameters: [f32; 3],
    limits_after: bool,
}

impl Gating {
    fn bind(node: &mut Binder) -> Result<Self> {
        use ExpertActivation::*;
        let names = [
            ("relu", Relu),
            ("relu2", SquaredRelu),
            ("gelu", Gelu),
            ("silu", Silu),
            ("identity", Identity),
            ("geglu", GeGlu),
            ("swiglu", SwiGlu),
        ];
        Ok(Self {
            activation: node.choice("activation_type", &names)?,
            fusion: node.attr_or("swiglu_fusion", 0)?,
            parameters: [
                node.attr_or("activation_alpha", 1.0)?,
                node.attr_or("activation_beta", 0.0)?,
                node.attr_or("swiglu_limit", f32::INFINITY)?,
            ],
            limits_after: node.attr_or("swiglu_limit_after_activation", false)?,
        })
    }

    /// `third` is the third layer's output, if there is one.
    fn apply(&self, first: Array, third: Option<Array>) -> Result<Array> {
        let (gate, value) = match third {
            None if matches!(self.activation, ExpertActivation::GeGlu | ExpertActivation::SwiGlu) => {
                ensure!(
                    first.dim(-1)? % 2 == 0,
                    "the first layer's {first} does not split into gates and values"
                );
                let len = first.dim(-1)? / 2;
                let (second, step) = if self.fusion == 2 { (len, 1) } else { (1, 2) };
                let half = |start| first.slice_axis(-1, Span { start, len, step });
                (half(0)?, Some(half(second)?))
            }
            third => (first, third),
        };
        let activated = match self.activation {
            ExpertActivation::Relu => gate.maximum(0),
            ExpertActivation::SquaredRelu => fused([&gate], |x| x[0].maximum(0)?.square()),
            ExpertActivation::Gelu | ExpertActivation::GeGlu => tanh_gelu(&gate),
            ExpertActivation::Silu => fused([&gate], |x| x[0].sigmoid()?.mul(&x[0])),
            ExpertActivation::Identity => Ok(gate),
            ExpertActivation::SwiGlu => {
                let [alpha, beta, limit] = self.parameters;
                let (before, after) =
                    if self.limits_after { (f32::INFINITY, limit) } else { (limit, f32::INFINITY) };
                let scalars: Vec<_> = [alpha, beta, limit, before, after]
                    .iter()
                    .map(|&x| Array::scalar(DType::F32, x))
                    .try_collect()?;
                let value = value.context("SwiGLU has no values")?;
                return fused(
                    [&gate, &value, &scalars[0], &scalars[1], &scalars[2], &scalars[3], &scalars[4]],
                    |x| {
                        let [gate, value, alpha, beta, limit, before, after] = x else {
                            bail!("SwiGLU has seven operands")
                        };
                        let gate = gate.minimum(before)?;
                        let value = value.minimum(limit)?.maximum(limit.neg()?)?;
                        gate.mul(alpha)?
                            .sigmoid()?
                            .mul(&gate)?
                            .minimum(after)?
                            .mul(value.add(beta)?)?
                            .cast(x[0].dtype())
                    },
                );
            }
        }?;
        activated.affine(value.as_ref(), None)
    }
}

/// The layers are the first, the second and perhaps the third. `shares` weighs the picked experts in
/// place of the router's softmax.
fn mixture(
    node: &mut Binder,
    layers: [Option<Layer>; 3],
    shares: Option<Operand<Array>>,
    always_normalizes: bool,
) -> Bound {
    let [Some(first), Some(second), third] = layers else { bail!("the experts need two layers") };
    let x = node.tensor(0, UP_TO_FLOAT32)?;
    let logits = node.tensor(1, UP_TO_FLOAT32)?;
    let gating = Gating::bind(node)?;
    let count = positive(node, "k")?;
    let normalizes = node.attr_or("normalize_routing_weights", false)?;
    ensure!(!node.attr_or("use_sparse_mixer", false)?, "the sparse mixer is not supported");

    node.computes(move |frame| {
        let x = &frame[x];
        let logits = &frame[logits];
        let width = x.dim(-1)?;
        let experts = logits.dim(-1)?;
        let tokens = shape::element_count(&x.shape()[..x.rank() - 1])? as i64;
        ensure!(
            logits.size() as i64 == tokens * experts,
            "the router's {logits} does not have a row for each token of {x}"
        );
        ensure!(count <= experts, "cannot pick {count} of {experts} experts");
        if x.size() == 0 {
            return Ok(x.clone());
        }
        let logits = logits.reshape(&[tokens, experts])?.widen()?;
        let indices = Indices::sorting(&logits, 1)?.slice_axis(1, Span::new(experts - count, count))?;
        let shares = match frame.get(shares) {
            Some(given) => {
                let picked = given.reshape(&[tokens, experts])?.widen()?.take_along_last(&indices)?;
                if normalizes { picked.div(picked.reduce(Reduction::Sum, &[1], true)?)? } else { picked }
            }
            None if normalizes || always_normalizes => logits.take_along_last(&indices)?.softmax(1)?,
            None => logits.softmax(1)?.take_along_last(&indices)?,
        };

        let mut rows = x.reshape(&[tokens, 1, 1, width])?;
        let mut picks = Picks { indices, experts, are_sorted: false };
        let mut undo = None;
        if picks.indices.array().size() >= LEAST_SORTED_PICKS {
            let flat = picks.indices.reshape(&[-1])?;
            let order = Indices::sorting(flat.array(), 0)?;
            rows = x.reshape(&[tokens, 1, width])?.take_rows(&order.blocks(count)?)?;
            picks = Picks { indices: flat.take(&order)?, experts, are_sorted: true };
            undo = Some(Indices::sorting(order.array(), 0)?);
        }
        let third = third.map(|third| third.apply(frame, &rows, &picks)).transpose()?;
        let y = second.apply(frame, &gating.apply(first.apply(frame, &rows, &picks)?, third)?, &picks)?;
        ensure!(y.dim(-1)? == width, "the experts' outputs are not as wide as {x}");
        let y = undo.map_or(Ok(y.clone()), |undo| y.take_rows(&undo))?.reshape(&[tokens, count, width])?;
        y.mul(shares.unsqueeze(2)?)?.reduce(Reduction::Sum, &[1], false)?.reshape(x.shape())
    })
}

fn moe(node: &mut Binder) -> Bound {
    let mut layer = |index| {
        let bias = node.optional_tensor(index + 1, UP_TO_FLOAT32)?;
        anyhow::Ok(
            node.optional_tensor(index, UP_TO_FLOAT32)?
                .map(|weights| Layer { weights: Weights::Dense(weights), bias }),
        )
    };
    let layers = [layer(2)?, layer(4)?, layer(6)?];
    mixture(node, layers, None, false)
}

fn quantized_moe(node: &mut Binder) -> Bound {
    node.choice("quant_type", &[("int", ())])?;
    ensure!(node.attr_or("weights_prepacked", -1i64)? != 1, "prepacked weights are not supported");
    node.ignore_attr("accuracy_level");
    let bits = node.attr_or("expert_weight_bits", 4)?;
    let size = node.attr_or("block_size", 0)?;
    let mut layer = |number: usize| {
        let bits = check_bits(node.attr_or(&format!("fc{number}_expert_weight_bits"), bits)?)?;
        let index = 3 * number - 1;
        node.optional(index, |node, index| quantized_layer(node, index, 10 + number, bits, size))
    };
    let layers = [layer(1)?, layer(2)?, layer(3)?];
    let shares = node.optional_tensor(14, UP_TO_FLOAT32)?;
    mixture(node, layers, shares, true)
}

/// The codes are the input at `index`, and the scales and the bias follow them.
fn quantized_layer(
    node: &mut Binder,
    index: usize,
    zero_points: usize,
    bits: i64,
    size: i64,
) -> Result<Layer> {
    let is_blocked = size > 0;
    let dtype = node.dtype(0)?;
    let size = match node.constant(index).and_then(|codes| codes.shape.last()) {
        _ if is_blocked => check_block_size(size)?,
        // One scale serves a whole row.
        Some(&bytes @ 1..) => (bytes * 8 / bits + 31) / 32 * 32,
        _ => bail!("weights without blocks must be constant"),
    };
    let scales = |node: &mut Binder| {
        let given = node.tensor(index + 1, UP_TO_FLOAT32)?;
        anyhow::Ok(node.prepared(given, format!("by block as {dtype}"), move |x| {
            x.reshape(&[x.dim(0)?, x.dim(1)?, -1])?.cast(dtype)
        }))
    };
    let zero_points = match node.optional_tensor(zero_points, |dtype| dtype == DType::U8)? {
        Some(packed) => {
            let operands = [packed, scales(node)?];
            Some(node.prepared_from(&operands, format!("codes of {bits} bits"), move |x| {
                let count = x[1].dim(if x[0].rank() == 3 { 2 } else { 1 })?;
                x[0].unpack_codes(bits, count)?.reshape(x[1].shape())
            }))
        }
        None => None,
    };
    let codes = node.tensor(index, |dtype| dtype == DType::U8)?;
    let scales = [scales(node)?, scales(node)?];
    let weights =
        Weights::Quantized(BlockWeights::bind(node, Blocks { codes, scales, zero_points, bits, size }));
    Ok(Layer { weights, bias: node.optional_tensor(index + 2, UP_TO_FLOAT32)? })
}
