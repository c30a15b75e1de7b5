//! `MoE` and `QMoE`: routing tokens to experts, and weighing what those return.

use super::layer::{Layer, Picks, Quantization};
use crate::mlx::{Indices, fused};
use crate::ops::common::{MICROSOFT, UP_TO_FLOAT32, positive};
use crate::ops::nn::activation::tanh_gelu;
use crate::ops::prelude::*;

pub const OPERATORS: &[Operator] = &[
    op("MoE", 1.., moe).domain(MICROSOFT).limits("No sparse mixer"),
    op("QMoE", 1.., quantized_moe)
        .domain(MICROSOFT)
        .limits("No sparse mixer; not CUDA's packing; no float8 activations, nor float8 weights in tiles"),
];

/// From this many picks on, sorting them by expert lets MLX read each expert's weights once.
const LEAST_SORTED_PICKS: usize = 64;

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
    if let Some(&experts) = node.constant(2).and_then(|weights| weights.shape.first()) {
        ensure!(count <= experts, "cannot pick {count} of {experts} experts");
    }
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
    let layers = [Layer::dense(node, 2)?, Layer::dense(node, 4)?, Layer::dense(node, 6)?];
    mixture(node, layers, None, false)
}

fn quantized_moe(node: &mut Binder) -> Bound {
    let quantization = Quantization::bind(node)?;
    let layers = [quantization.layer(node, 1)?, quantization.layer(node, 2)?, quantization.layer(node, 3)?];
    let shares = node.optional_tensor(14, UP_TO_FLOAT32)?;
    mixture(node, layers, shares, true)
}
