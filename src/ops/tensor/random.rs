//! Random operators. Each node draws afresh in each run, from a sequence that its seed fixes.

use crate::mlx::{Generator, Indices, formula};
use crate::ops::prelude::*;

const SEED: &str = "A seed gives a repeatable sequence, but not the CPU provider's";

pub const OPERATORS: &[Operator] = &[
    op("RandomUniform", 1.., uniform).limits(SEED),
    op("RandomUniformLike", 1.., uniform).limits(SEED),
    op("RandomNormal", 1.., normal).limits(SEED),
    op("RandomNormalLike", 1.., normal).limits(SEED),
    op("Bernoulli", 15.., bernoulli).limits(SEED),
    op("Multinomial", 7.., multinomial).limits(SEED),
    op("Dropout", 7.., dropout).limits(SEED),
];

/// Up to this many samples are each compared with every class. More are found by bisection.
const FEW_SAMPLES: i64 = 16;

fn generator(node: &mut Binder) -> Result<Generator> {
    // The output has that type.
    node.ignore_attr("dtype");
    Ok(Generator::new(node.optional_attr("seed")?.map(|seed: f32| seed.to_bits().into())))
}

/// Fills the shape of the input, or else of the attribute.
fn draws(node: &mut Binder, draw: impl Fn(&Generator, &[i64], DType) -> Result<Array> + 'static) -> Bound {
    let generator = generator(node)?;
    let dtype = node.output_dtype(0)?;
    ensure!(dtype.is_float(), "{dtype} is not a float type");
    if node.has(0) {
        let dims = node.shape(0)?;
        return node.computes(move |frame| draw(&generator, &frame[dims], dtype));
    }
    let dims: Vec<i64> = node.attr("shape")?;
    node.computes(move |_| draw(&generator, &dims, dtype))
}

fn uniform(node: &mut Binder) -> Bound {
    let low = node.attr_or("low", 0f32)?;
    let high = node.attr_or("high", 1f32)?;
    draws(node, move |generator, dims, dtype| {
        let unit = generator.uniform(dims, dtype)?;
        let end = &Array::scalar(dtype, high)?;
        let drawn = &formula!(|end, unit, low| end.sub(low)?.mul(unit)?.add(low))?;
        // Rounding can reach `high`, which the interval leaves out.
        formula!(|drawn, end, low| drawn.keep_where(&drawn.not_equal(end)?, low))
    })
}

fn normal(node: &mut Binder) -> Bound {
    let mean = node.attr_or("mean", 0f32)?;
    let scale = node.attr_or("scale", 1f32)?;
    draws(node, move |generator, dims, dtype| {
        let standard = &generator.normal(dims, dtype)?;
        formula!(|standard, mean, scale| standard.mul(scale)?.add(mean))
    })
}

fn bernoulli(node: &mut Binder) -> Bound {
    let chances = node.tensor(0, FLOAT)?;
    let generator = generator(node)?;
    node.computes(move |frame| {
        let chances = &frame[chances];
        generator.uniform(chances.shape(), chances.dtype())?.less(chances)
    })
}

fn multinomial(node: &mut Binder) -> Bound {
    let logits = node.tensor(0, FLOAT)?;
    let samples = node.attr_or("sample_size", 1)?;
    ensure!(samples > 0, "sample_size {samples} is not positive");
    let generator = generator(node)?;
    node.computes(move |frame| {
        let logits = frame[logits].widen()?;
        let [batch, classes] = logits.dims()?;
        ensure!(classes > 0, "there are no classes");
        let draws = generator.uniform(&[batch, samples], logits.dtype())?;
        Array::by_samples(batch, 3 * classes as usize * logits.dtype().size(), |rows| {
            let logits = logits.slice_axis(0, rows)?;
            // Like the CPU provider, never pick a class whose logit is not finite.
            let finite = logits.keep_where(&logits.less(f64::INFINITY)?, f64::NEG_INFINITY)?;
            let edges = finite.softmax(1)?.accumulate(Reduction::Sum, 1, false, false)?;
            let total = edges.slice_axis(1, Span::new(classes - 1, 1))?;
            count_at_most(&edges, &draws.slice_axis(0, rows)?.mul(total)?)?.minimum(classes - 1)
        })
    })
}

/// For each of `values`, how many `edges` of the same row do not exceed it.
fn count_at_most(edges: &Array, values: &Array) -> Result<Array> {
    let classes = edges.dim(1)?;
    let samples = values.dim(1)?;
    if samples <= FEW_SAMPLES {
        let passed = edges.unsqueeze(1)?.less_equal(values.unsqueeze(2)?)?;
        return passed.cast(DType::I32)?.reduce(Reduction::Sum, &[2], false);
    }
    // The edges ascend, so each round settles one bit of the count.
    let mut count = Array::full(values.shape(), DType::I32, 0)?;
    for bit in (0..=classes.ilog2()).rev() {
        let tried = count.add(1i64 << bit)?.minimum(classes)?;
        let edge = edges.take_along_last(&Indices::clamped(&tried.sub(1)?, classes)?)?;
        count = tried.keep_where(&edge.less_equal(values)?, count)?;
    }
    Ok(count)
}

fn dropout(node: &mut Binder) -> Bound {
    let x = node.tensor(0, ANY)?;
    let training = node.optional_ints(2)?;
    let generator = Generator::new(node.optional_attr("seed")?.map(i64::cast_unsigned));
    // Before opset 12 it never trains, and the CPU provider's mask is all zeros.
    let idle_mask = node.version() >= 12;
    node.ignore_attr("ratio");
    node.ignore_input(1);
    let ratio = if training.is_some() && node.has(1) { Some(node.floats(1)?) } else { None };
    ensure!(
        training.is_none() || node.dtype(0)?.is_float(),
        "training needs a float type of 16 bits or more"
    );
    node.wants_output(1);
    node.views(x, move |frame| {
        let x = &frame[x];
        if frame.get(training).is_none_or(|flags| !flags.contains(&1)) {
            return Ok(vec![x.clone(), Array::full(x.shape(), DType::Bool, idle_mask)?]);
        }
        let &[ratio] = frame.get(ratio).map_or(&[0.5][..], |ratio| ratio) else {
            bail!("ratio must be a scalar")
        };
        ensure!((0.0..1.0).contains(&ratio), "ratio {ratio} is outside [0, 1)");
        let draws = generator.uniform(x.shape(), x.dtype())?;
        let mask = &draws.greater_equal(ratio)?;
        let share = Array::scalar(draws.dtype(), 1.0 - ratio)?;
        Ok(vec![formula!(|x, mask, share| x.mul(mask)?.div(share))?, mask.clone()])
    })
}
