//! Scaling, filling and arranging the features of classical models.

use crate::ops::prelude::*;

pub const ML: &str = "ai.onnx.ml";

pub const OPERATORS: &[Operator] = &[
    op("ArrayFeatureExtractor", 1.., array_feature_extractor).domain(ML).limits("Not strings"),
    op("Binarizer", 1.., binarizer).domain(ML),
    op("FeatureVectorizer", 1.., feature_vectorizer).domain(ML),
    op("Imputer", 1.., imputer).domain(ML),
    op("Normalizer", 1.., normalizer).domain(ML),
    op("Scaler", 1.., scaler).domain(ML),
];

/// `[samples, features]` in float32. A vector is one sample.
pub fn samples(x: &Array) -> Result<Array> {
    ensure!(matches!(x.rank(), 1 | 2), "{x} is neither one sample nor a matrix of samples");
    x.with_rank(2)?.cast(DType::F32)
}

/// Calls an elementwise `f` on `x` in rows of features, for `parameters` that are one or one each.
fn by_feature(x: &Array, parameters: &Array, f: impl Fn(&Array) -> Result<Array>) -> Result<Array> {
    let features = x.dim((x.rank() > 1).into())?;
    let count = parameters.dim(0)?;
    ensure!(count == 1 || count == features, "{count} values do not fit the {features} features of {x}");
    f(&x.reshape(&[-1, count])?)?.reshape(x.shape())
}

fn scaler(node: &mut Binder) -> Bound {
    let offset: Vec<f32> = node.attr("offset")?;
    let scale: Vec<f32> = node.attr("scale")?;
    ensure!(!scale.is_empty() && offset.len() == scale.len(), "offset and scale must have one length");
    let x = node.tensor(0, NUMERIC)?;
    let offset = node.literal(Tensor::vector(DType::F32, offset))?;
    let scale = node.literal(Tensor::vector(DType::F32, scale))?;
    node.computes(move |frame| {
        by_feature(&frame[x], &frame[scale], |x| x.sub(&frame[offset])?.mul(&frame[scale]))
    })
}

fn imputer(node: &mut Binder) -> Bound {
    let x = node.tensor(0, NUMERIC)?;
    let dtype = node.dtype(0)?;
    let floats = (
        node.attr_or("imputed_value_floats", Vec::<f32>::new())?,
        node.attr_or("replaced_value_float", 0f32)?,
    );
    let ints = (
        node.attr_or("imputed_value_int64s", Vec::<i64>::new())?,
        node.attr_or("replaced_value_int64", 0i64)?,
    );
    let (fills, missing): (_, Number) = if dtype.is_float() {
        (Tensor::vector(dtype, floats.0), floats.1.into())
    } else {
        (Tensor::vector(dtype, ints.0), ints.1.into())
    };
    ensure!(fills.size() > 0, "it has no imputed values for {dtype}");
    let fills = node.literal(fills)?;
    node.computes(move |frame| {
        by_feature(&frame[x], &frame[fills], |x| {
            let present = if missing.to_f64().is_nan() { x.equal(x) } else { x.not_equal(missing) };
            x.keep_where(&present?, &frame[fills])
        })
    })
}

fn normalizer(node: &mut Binder) -> Bound {
    type Norm = fn(&Array) -> Result<Array>;
    let norms: [(_, Norm); 3] = [
        ("MAX", |x| x.keep_where(&x.equal(x)?, f32::MIN)?.reduce(Reduction::Max, &[1], true)),
        ("L1", |x| x.abs()?.reduce(Reduction::Sum, &[1], true)),
        ("L2", |x| x.square()?.reduce(Reduction::Sum, &[1], true)?.sqrt()),
    ];
    let x = node.tensor(0, NUMERIC)?;
    let norm = node.choice("norm", &norms)?;
    node.computes(move |frame| {
        let rows = samples(&frame[x])?;
        let norm = norm(&rows)?;
        rows.div(norm.keep_where(&norm.not_equal(0)?, 1)?)?.reshape(frame[x].shape())
    })
}

fn binarizer(node: &mut Binder) -> Bound {
    let x = node.tensor(0, NUMERIC)?;
    let threshold = node.attr_or("threshold", 0f32)?;
    node.computes(move |frame| {
        let x = &frame[x];
        x.not_equal(x)?.fail_if_any("the input has a NaN")?;
        x.greater(Array::scalar(DType::F32, threshold)?)
    })
}

fn array_feature_extractor(node: &mut Binder) -> Bound {
    let x = node.tensor(0, NUMERIC)?;
    let indices = node.tensor(1, INDEX)?;
    node.computes(move |frame| {
        let x = &frame[x];
        let indices = frame[indices].within(0..=x.dim(-1)? - 1, "index")?;
        x.with_rank(x.rank().max(2))?.take(&indices.reshape(&[-1])?, -1)
    })
}

fn feature_vectorizer(node: &mut Binder) -> Bound {
    let inputs = node.tensors(NUMERIC)?;
    let widths = node.attr::<Vec<i64>>("inputdimensions")?;
    let valid = widths.len() == inputs.len() && widths.iter().all(|&width| width >= 0);
    ensure!(valid, "inputdimensions = {widths:?} does not fit {} inputs", inputs.len());
    node.computes(move |frame| {
        let fit = |(&input, &width): (&Operand<Array>, &i64)| {
            let rows = frame[input].with_rank(frame[input].rank().max(2))?.flatten_from(1)?;
            let kept = width.min(rows.dim(1)?);
            rows.slice_axis(1, Span::new(0, kept))?.cast(DType::F32)?.pad(&[(0, 0), (0, width - kept)], 0)
        };
        let parts: Vec<_> = inputs.iter().zip(&widths).map(fit).try_collect()?;
        Array::concat(&parts.iter().collect_vec(), 1)
    })
}
