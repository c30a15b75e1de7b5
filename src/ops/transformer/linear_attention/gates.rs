//! The gates before and after linear attention, and beside a mixture's shared expert.

use crate::mlx::{formula, fused};
use crate::ops::common::{MICROSOFT, UP_TO_FLOAT32};
use crate::ops::nn::activation::softplus;
use crate::ops::prelude::*;

pub const OPERATORS: &[Operator] = &[
    op("LinearAttentionGate", 1.., linear_attention_gate).domain(MICROSOFT),
    op("GatedRMSNorm", 1.., gated_rms_norm).domain(MICROSOFT),
    op("GatedAdd", 1.., gated_add).domain(MICROSOFT),
];

fn linear_attention_gate(node: &mut Binder) -> Bound {
    let steps = node.tensor(0, UP_TO_FLOAT32)?;
    let bias = node.tensor(1, UP_TO_FLOAT32)?;
    let factor = node.tensor(2, UP_TO_FLOAT32)?;
    let rates = node.wants_output(1).then(|| node.tensor(3, UP_TO_FLOAT32)).transpose()?;
    node.ignore_input(3);
    node.computes(move |frame| {
        let steps = &frame[steps];
        let heads = steps.dim(-1)?;
        let fits = frame[bias].size() as i64 == heads && frame[factor].size() as i64 == heads;
        ensure!(fits, "dt_bias and decay_scale must have an element for each of {heads} heads");
        let bias = frame[bias].reshape(&[heads])?;
        let factor = frame[factor].reshape(&[heads])?;
        let mut results = vec![formula!(|steps, bias, factor| softplus(&steps.add(bias)?)?.mul(factor))?];
        if let Some(rates) = frame.get(rates) {
            ensure!(rates.shape() == steps.shape(), "{rates} and {steps} differ in shape");
            results.push(formula!(|rates| rates.sigmoid())?);
        }
        Ok(results)
    })
}

fn gated_rms_norm(node: &mut Binder) -> Bound {
    let x = node.tensor(0, UP_TO_FLOAT32)?;
    let gain = node.tensor(1, UP_TO_FLOAT32)?;
    let gain = node.prepared(gain, "widened", Array::widen);
    let gate = node.tensor(2, UP_TO_FLOAT32)?;
    let is_silu = node.choice("activation", &[("silu", true), ("swish", true), ("sigmoid", false)])?;
    let epsilon = node.attr_or("epsilon", 1e-5)?;
    node.computes(move |frame| {
        let x = &frame[x];
        let gate = &frame[gate];
        let [size] = frame[gain].dims()?;
        ensure!(size > 0 && x.dim(-1)? % size == 0, "{x} does not split into groups of {size}");
        ensure!(gate.shape() == x.shape(), "the gate {gate} does not have the shape of {x}");
        let groups = x.widen()?.reshape(&[x.size() as i64 / size, size])?;
        let normed = groups.rms_norm(Some(&frame[gain]), epsilon)?.reshape(x.shape())?;
        if is_silu {
            formula!(|gate, normed| gate.sigmoid()?.mul(gate)?.mul(normed))
        } else {
            formula!(|gate, normed| gate.sigmoid()?.mul(normed))
        }
    })
}

fn gated_add(node: &mut Binder) -> Bound {
    let x = node.tensor(0, UP_TO_FLOAT32)?;
    let y = node.tensor(1, UP_TO_FLOAT32)?;
    let gate = node.tensor(2, UP_TO_FLOAT32)?;
    let projection = node.optional_tensor(3, UP_TO_FLOAT32)?;
    node.computes(move |frame| {
        let x = &frame[x];
        let y = &frame[y];
        let gate = match frame.get(projection) {
            Some(projection) => {
                let logits = &frame[gate].matmul(projection)?;
                formula!(|logits| logits.sigmoid())?
            }
            None => frame[gate].clone(),
        };
        let fits = x.shape() == y.shape() && *gate.shape() == *x.shape_with(x.axis(-1)?, 1);
        ensure!(fits, "the gate {gate} is not one number for each row of {x} and {y}");
        // The product is rounded to the operands' type, as by a node of its own.
        fused([x, y, &gate], |x| x[1].mul(&x[2])?.add(&x[0]))
    })
}
