//! Activations that another operator's attributes name.

use super::activation::{celu, clipped_line, elu, scaled_elu, softplus, softsign, thresholded_relu};
use crate::mlx::formula;
use crate::ops::prelude::*;

#[derive(Clone, Copy, PartialEq)]
pub enum Activation {
    Relu,
    Tanh,
    Sigmoid,
    Softsign,
    Softplus,
    LeakyRelu(f32),
    ThresholdedRelu(f32),
    Elu(f32),
    Celu(f32),
    Selu(f32, f32),
    ParametricSoftplus(f32, f32),
    Affine(f32, f32),
    ScaledTanh(f32, f32),
    HardSigmoid(f32, f32),
    Clip(f32, f32),
}

impl Activation {
    /// `parameter(0)` and `parameter(1)` are asked for alpha and then beta or gamma, if the function has them.
    /// The defaults are the CPU provider's.
    pub fn new(name: &str, mut parameter: impl FnMut(usize) -> Option<f32>) -> Result<Self> {
        let mut given = |index, default| parameter(index).unwrap_or(default);
        Ok(match &*name.to_ascii_lowercase() {
            "relu" => Self::Relu,
            "tanh" => Self::Tanh,
            "sigmoid" => Self::Sigmoid,
            "softsign" => Self::Softsign,
            "softplus" => Self::Softplus,
            "leakyrelu" => Self::LeakyRelu(given(0, 0.01)),
            "thresholdedrelu" => Self::ThresholdedRelu(given(0, 0.0)),
            "elu" => Self::Elu(given(0, 1.0)),
            "celu" => Self::Celu(given(0, 1.0)),
            "selu" => Self::Selu(given(0, 1.673_263_2), given(1, 1.050_701)),
            "parametricsoftplus" => Self::ParametricSoftplus(given(0, 1.0), given(1, 1.0)),
            "affine" => Self::Affine(given(0, 0.0), given(1, 0.0)),
            "scaledtanh" => Self::ScaledTanh(given(0, 0.0), given(1, 0.0)),
            "hardsigmoid" => Self::HardSigmoid(given(0, 0.2), given(1, 0.5)),
            "clip" => Self::Clip(given(0, f32::MIN), given(1, f32::MAX)),
            _ => bail!("the activation {name:?} is not supported"),
        })
    }

    pub fn apply(self, x: &Array) -> Result<Array> {
        match self {
            Self::Relu => x.maximum(0),
            Self::Tanh => x.tanh(),
            Self::Sigmoid => x.sigmoid(),
            Self::Softsign => softsign(x),
            Self::Softplus => formula!(|x| softplus(x)),
            Self::LeakyRelu(alpha) => x.leaky_relu(alpha),
            Self::ThresholdedRelu(alpha) => thresholded_relu(x, alpha),
            Self::Elu(alpha) => formula!(|x, alpha| elu(x, alpha)),
            Self::Celu(alpha) => celu(x, alpha),
            Self::Selu(alpha, gamma) => scaled_elu(x, alpha, gamma),
            Self::ParametricSoftplus(alpha, beta) => {
                formula!(|x, alpha, beta| softplus(&x.mul(beta)?)?.mul(alpha))
            }
            Self::Affine(alpha, beta) => formula!(|x, alpha, beta| x.mul(alpha)?.add(beta)),
            Self::ScaledTanh(alpha, beta) => formula!(|x, alpha, beta| x.mul(beta)?.tanh()?.mul(alpha)),
            Self::HardSigmoid(alpha, beta) => clipped_line(x, alpha, beta),
            Self::Clip(low, high) => formula!(|x, low, high| x.maximum(low)?.minimum(high)),
        }
    }
}
