//! Support vector machines, as libsvm and liblinear define them.

use super::linear::{Transform, best_label, linear, matrix};
use super::preprocess::{ML, samples};
use crate::ops::prelude::*;

pub const OPERATORS: &[Operator] = &[
    op("SVMClassifier", 1.., svm_classifier)
        .domain(ML)
        .limits("Not string labels. With `prob_a`, it waits for the device until the estimates converge"),
    op("SVMRegressor", 1.., svm_regressor).domain(ML),
];

#[derive(Clone, Copy)]
enum Kernel {
    Linear,
    Polynomial,
    Radial,
    Sigmoid,
}

/// Binds the kernel function of each sample and each of `count` support vectors.
fn similarities(node: &mut Binder, count: i64) -> Result<impl Fn(&Frame) -> Result<Array> + use<>> {
    use Kernel::*;
    let x = node.tensor(0, NUMERIC)?;
    let vectors = matrix(node, "support_vectors", count)?;
    let kernels = [("LINEAR", Linear), ("POLY", Polynomial), ("RBF", Radial), ("SIGMOID", Sigmoid)];
    let kernel = node.choice("kernel_type", &kernels)?;
    let (gamma, constant, degree) = match node.attr_or("kernel_params", Vec::<f32>::new())?[..] {
        [] => (0.0, 0.0, 0.0),
        [gamma, constant, degree] => (gamma, constant, degree),
        _ => bail!("kernel_params does not have three values"),
    };
    Ok(move |frame: &Frame| {
        let x = samples(&frame[x])?;
        let vectors = &frame[vectors];
        ensure!(x.dim(1)? == vectors.dim(1)?, "{x} does not have {} features", vectors.dim(1)?);
        let products = |factor| x.matmul_scaled(&vectors.matrix_transpose()?, factor);
        match kernel {
            Linear => products(1.0),
            Polynomial => products(gamma)?.add(constant)?.pow(degree),
            Sigmoid => products(gamma)?.add(constant)?.tanh(),
            Radial => x.squared_distances(vectors)?.mul(-gamma)?.exp(),
        }
    })
}

/// Binds a model without support vectors, whose scores all have the intercept `rho`.
fn without_vectors(node: &mut Binder, columns: usize) -> Result<impl Fn(&Frame) -> Result<Array> + use<>> {
    for name in ["kernel_type", "kernel_params", "support_vectors"] {
        node.ignore_attr(name);
    }
    let rho = *node.attr::<Vec<f32>>("rho")?.first().context("rho is empty")?;
    linear(node, vec![rho; columns])
}

fn svm_regressor(node: &mut Binder) -> Bound {
    let count = node.attr_or("n_supports", 0)?;
    let one_class = node.attr_or("one_class", false)?;
    // The CPU provider does not apply it.
    node.ignore_attr("post_transform");
    let finish =
        move |y: Array| if one_class { y.greater(0)?.cast(DType::F32)?.mul(2)?.sub(1) } else { Ok(y) };
    if count <= 0 {
        let scores = without_vectors(node, 1)?;
        return node.computes(move |frame| finish(scores(frame)?));
    }
    let similarities = similarities(node, count)?;
    let weights = table(node, "coefficients", [count, 1])?;
    let rho = table(node, "rho", [1, 1])?;
    node.computes(move |frame| {
        finish(similarities(frame)?.matmul_add(&frame[weights], &frame[rho], 1.0, 1.0)?)
    })
}

/// A list of floats as a matrix of `dims`.
fn table(node: &mut Binder, name: &str, dims: [i64; 2]) -> Result<Operand<Array>> {
    let values = Tensor::new(DType::F32, &dims, node.attr::<Vec<f32>>(name)?);
    node.literal(values.with_context(|| format!("{name} does not have {} by {} values", dims[0], dims[1]))?)
}

fn svm_classifier(node: &mut Binder) -> Bound {
    let labels: Vec<i64> = node.attr("classlabels_ints")?;
    let sizes: Vec<i64> = node.attr_or("vectors_per_class", vec![])?;
    let classes = labels.len() as i64;
    let transform = Transform::new(node)?;
    ensure!(classes >= 2, "it has fewer than two classes");
    let labels = node.literal(Tensor::vector(DType::I64, labels))?;
    let calibrated = !node.attr_or("prob_a", Vec::<f32>::new())?.is_empty();
    node.ignore_attr("prob_b");
    node.output_count();
    if sizes.iter().all(|&size| size == 0) {
        let positive = node.attr::<Vec<f32>>("coefficients")?.iter().all(|&weight| weight >= 0.0);
        let scores = without_vectors(node, classes as usize)?;
        return node.computes(move |frame| {
            let scores = scores(frame)?;
            let labels = &frame[labels];
            let mut label = best_label(labels, &scores)?;
            if classes == 2 && !calibrated {
                // The CPU provider gives the second label whenever either score is high.
                let best = scores.reduce(Reduction::Max, &[1], false)?;
                let high = if positive { best.greater_equal(0.5) } else { best.greater(0) };
                label = labels.slice_axis(0, Span::new(1, 1))?.keep_where(&high?, label)?;
            }
            Ok(vec![label, transform.apply(&scores)?])
        });
    }

    let valid =
        sizes.len() as i64 == classes && sizes.iter().all(|&size| (0..=i32::MAX.into()).contains(&size));
    ensure!(valid, "vectors_per_class = {sizes:?} does not fit {classes} classes");
    let pairs = classes * (classes - 1) / 2;
    let decisions = decisions(node, sizes)?;
    let mut per_pair = |name| table(node, name, [1, pairs]);
    let calibration = if calibrated { Some((per_pair("prob_a")?, per_pair("prob_b")?)) } else { None };
    let widen = (classes == 2 && !calibrated)
        .then(|| transform.second_class(transform != Transform::None))
        .transpose()?;
    node.computes(move |frame| {
        let decisions = decisions(frame)?;
        let wins = both_ways(&decisions.greater(0)?.cast(DType::F32)?, classes)?;
        let label = best_label(&frame[labels], &wins.reduce(Reduction::Sum, &[2], false)?)?;
        let scores = match (calibration, &widen) {
            (Some((a, b)), _) => {
                let chances = decisions.mul(&frame[a])?.add(&frame[b])?.neg()?.sigmoid()?;
                transform.apply(&couple(&both_ways(&chances.clip(1e-7, 1.0 - 1e-7)?, classes)?)?)?
            }
            (None, Some(widen)) => widen(&decisions)?,
            (None, None) => transform.apply(&decisions)?,
        };
        Ok(vec![label, scores])
    })
}

/// Binds the score of each pair of classes, which is positive where the first wins.
fn decisions(node: &mut Binder, sizes: Vec<i64>) -> Result<impl Fn(&Frame) -> Result<Array> + use<>> {
    let rivals = sizes.len() as i64 - 1;
    let count = sizes.iter().sum();
    let similarities = similarities(node, count)?;
    let weights = table(node, "coefficients", [rivals, count])?;
    let rho = table(node, "rho", [1, rivals * (rivals + 1) / 2])?;
    let pairs = || (0..=rivals).tuple_combinations::<(_, _)>();
    let firsts = node.literal(Tensor::vector(DType::I64, pairs().map(|(i, j)| i * rivals + j - 1)))?;
    let seconds = node.literal(Tensor::vector(DType::I64, pairs().map(|(i, j)| j * rivals + i)))?;
    Ok(move |frame: &Frame| {
        // What each class's own vectors say against each of its rivals.
        let similarities = similarities(frame)?;
        let mut parts = Vec::new();
        let mut start = 0;
        for &size in &sizes {
            let own = Span::new(start, size);
            parts.push(
                similarities
                    .slice_axis(1, own)?
                    .matmul(&frame[weights].slice_axis(1, own)?.matrix_transpose()?)?,
            );
            start += size;
        }
        let parts = Array::concat(&parts.iter().collect_vec(), 1)?;
        parts.take(&frame[firsts], 1)?.add(parts.take(&frame[seconds], 1)?)?.add(&frame[rho])
    })
}

/// From each pair's chance that its first class wins, `[samples, i, j]` chances that `i` beats `j`.
fn both_ways(chances: &Array, classes: i64) -> Result<Array> {
    let [rows, pairs] = chances.dims()?;
    let pair = |i: i64, j: i64| i * classes - i * (i + 1) / 2 + j - i - 1;
    let sources = Array::table(classes * classes, |at| match (at / classes, at % classes) {
        (i, j) if i < j => pair(i, j),
        (i, j) if i > j => pairs + pair(j, i),
        _ => 2 * pairs,
    })?;
    let all = [chances, &chances.neg()?.add(1)?, &Array::full(&[rows, 1], DType::F32, 0)?];
    Array::concat(&all, 1)?.take(&sources, 1)?.reshape(&[rows, classes, classes])
}

/// Each class's probability from the pairs', by the second method of Wu, Lin and Weng (2004). It stops
/// each sample where libsvm does, which is far enough from the limit to show.
fn couple(beats: &Array) -> Result<Array> {
    let [rows, classes, _] = beats.dims()?;
    let index = Array::iota(classes, DType::I32)?;
    let identity = index.unsqueeze(1)?.equal(&index)?.cast(DType::F32)?;
    let diagonal = beats.square()?.reduce(Reduction::Sum, &[1], true)?;
    let q = identity.mul(&diagonal)?.sub(beats.mul(beats.matrix_transpose()?)?)?;
    let shortfall = |p: &Array| {
        let qp = p.matmul(&q)?;
        qp.mul(p)?.reduce(Reduction::Sum, &[2], true)?.sub(qp)
    };
    let mut p = Array::full(&[rows, 1, classes], DType::F32, 1.0 / classes as f32)?;
    for _ in 0..100 {
        let error = shortfall(&p)?.abs()?.reduce(Reduction::Max, &[2], true)?;
        let unsettled = error.greater_equal(0.005 / classes as f32)?;
        if unsettled.reduce_all(Reduction::Max)?.read_back()?.ints() == [0] {
            break;
        }
        let mut next = p.clone();
        for class in (0..classes).map(|class| Span::new(class, 1)) {
            let step = shortfall(&next)?.div(&diagonal)?.slice_axis(2, class)?;
            next = next.add(step.mul(identity.slice_axis(0, class)?)?)?.div(step.add(1)?)?;
        }
        p = next.keep_where(&unsettled, p)?;
    }
    p.reshape(&[rows, classes])
}
