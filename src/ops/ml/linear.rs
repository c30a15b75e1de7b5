//! Linear models, and the score transforms that they share with support vector machines.

use std::f32::consts::{PI, SQRT_2};

use super::preprocess::{ML, samples};
use crate::mlx::{Extreme, fused};
use crate::ops::prelude::*;

pub const OPERATORS: &[Operator] = &[
    op("LinearClassifier", 1.., linear_classifier).domain(ML).limits("Not string labels"),
    op("LinearRegressor", 1.., linear_regressor).domain(ML),
];

#[derive(Clone, Copy, PartialEq)]
pub enum Transform {
    None,
    Logistic,
    Probit,
    Softmax,
    SoftmaxZero,
}

impl Transform {
    pub fn new(node: &mut Binder) -> Result<Self> {
        let choices = [
            ("NONE", Self::None),
            ("LOGISTIC", Self::Logistic),
            ("PROBIT", Self::Probit),
            ("SOFTMAX", Self::Softmax),
            ("SOFTMAX_ZERO", Self::SoftmaxZero),
        ];
        node.choice("post_transform", &choices)
    }

    /// As on the CPU provider, only the probit applies to a single column.
    pub fn apply(self, scores: &Array) -> Result<Array> {
        match self {
            Self::Probit => fused([scores], |x| probit(&x[0])),
            _ if scores.dim(1)? == 1 => Ok(scores.clone()),
            Self::None => Ok(scores.clone()),
            Self::Logistic => scores.sigmoid(),
            Self::Softmax => scores.softmax(1),
            Self::SoftmaxZero => {
                scores.keep_where(&scores.abs()?.greater(1e-7)?, f32::NEG_INFINITY)?.softmax(1)
            }
        }
    }

    /// Two columns from a binary model's one: its complement or its negation, then itself.
    pub fn second_class(self, complements: bool) -> Result<impl Fn(&Array) -> Result<Array> + use<>> {
        ensure!(self != Self::Probit, "PROBIT is not defined for one score of two classes");
        Ok(move |score: &Array| {
            let whole = Array::scalar(DType::F32, complements && self != Self::Logistic)?;
            let both = Array::concat(&[&whole.sub(score)?, score], 1)?;
            if self == Self::Logistic { both.sigmoid() } else { Ok(both) }
        })
    }
}

/// With Winitzki's approximation of the inverse error function, which the CPU provider uses.
fn probit(p: &Array) -> Result<Array> {
    const A: f32 = 0.147;
    let x = p.mul(2)?.sub(1)?;
    let log = x.neg()?.add(1)?.mul(x.add(1)?)?.log()?;
    let middle = log.mul(0.5)?.add(2.0 / (PI * A))?;
    middle.square()?.sub(log.div(A)?)?.sqrt()?.sub(&middle)?.sqrt()?.mul(x.sign()?)?.mul(SQRT_2)
}

/// A list of floats as a matrix of `rows`.
pub fn matrix(node: &mut Binder, name: &str, rows: i64) -> Result<Operand<Array>> {
    let values = Tensor::vector(DType::F32, node.attr::<Vec<f32>>(name)?);
    ensure!(values.size() > 0, "{name} is empty");
    node.literal(values.reshape(&[rows, -1]).with_context(|| format!("{name} does not have {rows} rows"))?)
}

/// Binds `x @ coefficients.T + intercepts`.
pub fn linear(node: &mut Binder, intercepts: Vec<f32>) -> Result<impl Fn(&Frame) -> Result<Array> + use<>> {
    let x = node.tensor(0, NUMERIC)?;
    let weights = matrix(node, "coefficients", intercepts.len() as i64)?;
    let intercepts = node.literal(Tensor::vector(DType::F32, intercepts))?;
    Ok(move |frame: &Frame| {
        samples(&frame[x])?.matmul_add(&frame[weights].matrix_transpose()?, &frame[intercepts], 1.0, 1.0)
    })
}

/// The label of each row's first best score.
pub fn best_label(labels: &Array, scores: &Array) -> Result<Array> {
    labels.take(&scores.index_of(Extreme::Largest, 1, false)?.reshape(&[-1])?, 0)
}

fn linear_regressor(node: &mut Binder) -> Bound {
    let targets = node.attr_or("targets", 1i64)?;
    let weights = node.attr::<Vec<f32>>("coefficients")?.len();
    ensure!((1..=weights as i64).contains(&targets), "targets = {targets} does not fit the coefficients");
    let intercepts = node.optional_attr::<Vec<f32>>("intercepts")?.filter(|given| !given.is_empty());
    let intercepts = intercepts.unwrap_or_else(|| vec![0.0; targets as usize]);
    ensure!(intercepts.len() as i64 == targets, "intercepts does not have one value per target");
    let scores = linear(node, intercepts)?;
    let transform = Transform::new(node)?;
    node.computes(move |frame| transform.apply(&scores(frame)?))
}

fn linear_classifier(node: &mut Binder) -> Bound {
    let intercepts: Vec<f32> = node.attr("intercepts")?;
    let labels: Vec<i64> = node.attr("classlabels_ints")?;
    let columns = intercepts.len();
    let transform = Transform::new(node)?;
    ensure!(labels.len() == columns.max(2), "it has {} labels for {columns} scores", labels.len());
    let widen = if columns == 1 { Some(transform.second_class(true)?) } else { None };
    let scores = linear(node, intercepts)?;
    let labels = node.literal(Tensor::vector(DType::I64, labels))?;
    // It tells how the model was trained.
    node.ignore_attr("multi_class");
    node.output_count();
    node.computes(move |frame| {
        let scores = scores(frame)?;
        let contest = scores.pad(&[(0, 0), ((columns == 1).into(), 0)], 0)?;
        let reported = widen.as_ref().map_or_else(|| transform.apply(&scores), |widen| widen(&scores))?;
        Ok(vec![best_label(&frame[labels], &contest)?, reported])
    })
}
