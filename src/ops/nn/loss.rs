//! Classification losses.

use crate::ops::prelude::*;

pub const OPERATORS: &[Operator] = &[
    op("NegativeLogLikelihoodLoss", 12.., |node| {
        let log_chances = node.tensor(0, FLOAT)?;
        let loss = Loss::new(node)?;
        node.computes(move |frame| loss.of(&frame[log_chances], frame))
    }),
    op("SoftmaxCrossEntropyLoss", 12.., |node| {
        let scores = node.tensor(0, FLOAT)?;
        let loss = Loss::new(node)?;
        node.wants_output(1);
        node.computes(move |frame| {
            let log_chances = frame[scores].widen()?.log_softmax(1)?;
            Ok(vec![loss.of(&log_chances, frame)?, log_chances])
        })
    }),
];

struct Loss {
    labels: Operand<Array>,
    weights: Option<Operand<Array>>,
    ignored: Option<i64>,
    reduction: Option<Reduction>,
}

impl Loss {
    fn new(node: &mut Binder) -> Result<Self> {
        let reductions = [("mean", Some(Reduction::Mean)), ("sum", Some(Reduction::Sum)), ("none", None)];
        Ok(Self {
            labels: node.tensor(1, INDEX)?,
            weights: node.optional_tensor(2, FLOAT)?,
            ignored: node.optional_attr("ignore_index")?,
            reduction: node.choice("reduction", &reductions)?,
        })
    }

    /// `log_chances` has the classes on axis 1.
    fn of(&self, log_chances: &Array, frame: &Frame) -> Result<Array> {
        let labels = &frame[self.labels];
        let classes = log_chances.dim(1)?;
        let dims = [&log_chances.shape()[..1], &log_chances.shape()[2..]].concat();
        ensure!(labels.shape() == dims, "the labels {labels} do not fit {log_chances}");
        let counted = self.ignored.map(|ignored| labels.cast(DType::I64)?.not_equal(ignored)).transpose()?;
        let unless_ignored =
            |x: Array| counted.as_ref().map_or(Ok(x.clone()), |counted| x.keep_where(counted, 0));

        let labels = unless_ignored(labels.clone())?;
        let picked = log_chances.take_along(&labels.unsqueeze(1)?, 1)?.reshape(&dims)?.widen()?;
        let weights = match frame.get(self.weights) {
            Some(weights) => {
                ensure!(weights.shape() == [classes], "the weights {weights} do not fit {classes} classes");
                weights.widen()?.take(&labels, 0)?
            }
            None => Array::full(&dims, picked.dtype(), 1)?,
        };
        let losses = unless_ignored(picked.neg()?.mul(&weights)?)?;
        match self.reduction {
            None => Ok(losses),
            Some(Reduction::Mean) => {
                losses.reduce_all(Reduction::Sum)?.div(unless_ignored(weights)?.reduce_all(Reduction::Sum)?)
            }
            Some(reduction) => losses.reduce_all(reduction),
        }
    }
}
