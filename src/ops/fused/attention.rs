//! `Attend`, which stands for attention as exports spell it out. Its version is the Softmax's.

use crate::mlx::{LOWEST_MASK, Mask, fused};
use crate::ops::nn::activation::SoftmaxAxes;
use crate::ops::prelude::*;
use crate::ops::tensor::reshape::copy_zeros;

/// The node's inputs, in order. All but the first three are optional.
#[derive(Clone, Copy)]
pub enum AttendInput {
    Queries,
    /// Transposed, unless they are repeated.
    Keys,
    Values,
    /// Added to the scores.
    Mask,
    /// Scores become `fill` where this differs from the attribute `keeps`.
    Condition,
    /// Small values on the host. The attribute `divides` has a flag for each of the three.
    QueryScale,
    KeyScale,
    ScoreScale,
    /// The targets that Expand and then Reshape were given for the keys, after a new third axis.
    ExpandedKeys,
    RepeatedKeys,
    ExpandedValues,
    RepeatedValues,
    /// The targets that the scores are reshaped to before and after the mask is added.
    Grouped,
    Ungrouped,
}

#[derive(Clone, Copy)]
struct Scale {
    factor: Option<Operand<Tensor>>,
    divides: bool,
}

impl Scale {
    /// `None` unless it is one number, which leaves a matrix's shape alone.
    fn number(self, frame: &Frame) -> Option<f64> {
        let Some(factor) = frame.get(self.factor) else { return Some(1.0) };
        if factor.size() != 1 || factor.shape().len() > 2 {
            return None;
        }
        let number = factor.floats()[0];
        Some(if self.divides { number.recip() } else { number })
    }

    fn apply(self, frame: &Frame, x: &Array) -> Result<Array> {
        match frame.get(self.factor).map(Array::from_tensor).transpose()? {
            Some(factor) if self.divides => x.div(factor),
            Some(factor) => x.mul(factor),
            None => Ok(x.clone()),
        }
    }
}

/// Keys or values whose heads may each be repeated, to serve several of the queries'.
#[derive(Clone, Copy)]
struct Heads {
    source: Operand<Array>,
    expanded_and_repeated: Option<[Operand<Vec<i64>>; 2]>,
}

impl Heads {
    fn bind(node: &mut Binder, source: AttendInput, expanded: AttendInput) -> Result<Self> {
        let at = expanded as usize;
        let targets = if node.has(at) { Some([node.ints(at)?, node.ints(at + 1)?]) } else { None };
        Ok(Self { source: node.tensor(source as usize, FLOAT)?, expanded_and_repeated: targets })
    }

    /// The shapes after expanding and after reshaping.
    fn shapes(self, frame: &Frame) -> Result<Option<[Shape; 2]>> {
        let Some([expanded, repeated]) = self.expanded_and_repeated else { return Ok(None) };
        let mut widened = Shape::from_slice(frame[self.source].shape());
        widened.insert(shape::axis(2, widened.len() + 1)?, 1);
        let expanded = shape::broadcast(&widened, &frame[expanded])?;
        let repeated = shape::reshaped(&expanded, &copy_zeros(&frame[repeated], &expanded)?)?;
        Ok(Some([expanded, repeated]))
    }

    fn repeated(self, frame: &Frame) -> Result<Array> {
        let source = &frame[self.source];
        let Some([expanded, repeated]) = self.shapes(frame)? else { return Ok(source.clone()) };
        source.unsqueeze(2)?.broadcast_to(&expanded)?.reshape(&repeated)
    }

    /// The source, if repeating does no more than give it this many heads.
    fn shared_by<'a>(self, frame: &'a Frame, heads: i64) -> Option<&'a Array> {
        let source = &frame[self.source];
        let [expanded, repeated] = self.shapes(frame).ok()??;
        let [batch, groups, length, size] = source.dims().ok()?;
        let only_repeats = *expanded == [batch, groups, expanded[2], length, size]
            && *repeated == [batch, heads, length, size];
        only_repeats.then_some(source)
    }
}

/// A mask or a condition.
#[derive(Clone, Copy)]
struct Masking {
    whole: Option<Operand<Array>>,
    /// The axis on which it is cut to the length of the repeated keys.
    trimmed_axis: Option<i64>,
}

impl Masking {
    fn get(self, frame: &Frame, keys: Heads) -> Result<Option<Array>> {
        let Some(whole) = frame.get(self.whole) else { return Ok(None) };
        let Some(axis) = self.trimmed_axis else { return Ok(Some(whole.clone())) };
        let [_, repeated] = keys.shapes(frame)?.context("the keys are not repeated")?;
        let length = repeated.get(2).context("the keys have no length")?;
        whole.slice_axis(axis, Span::new(0, whole.dim(axis)?.min(*length))).map(Some)
    }
}

struct ExportedAttention {
    queries: Operand<Array>,
    keys: Heads,
    values: Heads,
    mask: Masking,
    condition: Masking,
    keeps: bool,
    /// Whether the model adds the fill to the scores, and does not put it in their place.
    adds_fill: bool,
    fill: f32,
    scales: [Scale; 3],
    regrouping: Option<[Operand<Vec<i64>>; 2]>,
    axes: SoftmaxAxes,
    /// Weights that are NaN, as in a row that is masked wholly with -inf, become zero.
    guarded: bool,
}

pub fn attend(node: &mut Binder) -> Bound {
    use AttendInput::*;
    let divides: Vec<i64> = node.attr("divides")?;
    let mut scale = |input: AttendInput| {
        let at = input as usize;
        let factor = node.optional(at, |node, at| node.host_tensor(at, FLOAT))?;
        anyhow::Ok(Scale { factor, divides: divides[at - QueryScale as usize] != 0 })
    };
    let scales = [scale(QueryScale)?, scale(KeyScale)?, scale(ScoreScale)?];
    let regrouping = node.optional_ints(Grouped as usize)?.zip(node.optional_ints(Ungrouped as usize)?);
    let fill = node.attr_or("fill", 0.0)?;
    let attention = ExportedAttention {
        queries: node.tensor(Queries as usize, FLOAT)?,
        keys: Heads::bind(node, Keys, ExpandedKeys)?,
        values: Heads::bind(node, Values, ExpandedValues)?,
        mask: Masking {
            whole: node.optional_tensor(Mask as usize, FLOAT)?,
            trimmed_axis: node.optional_attr("mask_axis")?,
        },
        condition: Masking {
            whole: node.optional_tensor(Condition as usize, BOOL)?,
            trimmed_axis: node.optional_attr("condition_axis")?,
        },
        keeps: node.attr_or("keeps", true)?,
        adds_fill: node.attr_or("adds_fill", false)?,
        fill: if fill > LOWEST_MASK { fill } else { fill / 2.0 },
        scales,
        regrouping: regrouping.map(Into::into),
        axes: SoftmaxAxes::new(node)?,
        guarded: node.attr_or("guarded", false)?,
    };
    node.computes(move |frame| attention.in_one_call(frame)?.map_or_else(|| attention.spelled_out(frame), Ok))
}

fn without_nan(x: &Array) -> Result<Array> {
    fused([x], |x| x[0].keep_where(&x[0].equal(&x[0])?, 0))
}

impl ExportedAttention {
    fn transposed_keys(&self, frame: &Frame) -> Result<Array> {
        let keys = self.keys.repeated(frame)?;
        if self.keys.expanded_and_repeated.is_some() { keys.matrix_transpose() } else { Ok(keys) }
    }

    fn filled(&self, scores: &Array, condition: &Array) -> Result<Array> {
        let fill = Array::scalar(scores.dtype(), self.fill)?;
        if self.keeps { scores.keep_where(condition, fill) } else { fill.keep_where(condition, scores) }
    }

    fn spelled_out(&self, frame: &Frame) -> Result<Array> {
        let [of_queries, of_keys, of_scores] = self.scales;
        let keys = of_keys.apply(frame, &self.transposed_keys(frame)?)?;
        // Half-precision scores could overflow, and could not hold the fill.
        let queries = of_queries.apply(frame, &frame[self.queries].widen()?)?;
        let mut scores = of_scores.apply(frame, &queries.matmul(&keys.widen()?)?)?;
        let regrouped = |scores: Array, step: usize| match self.regrouping {
            Some(targets) => scores.reshape(&copy_zeros(&frame[targets[step]], scores.shape())?),
            None => Ok(scores),
        };
        scores = regrouped(scores, 0)?;
        if let Some(condition) = &self.condition.get(frame, self.keys)? {
            scores = self.filled(&scores, condition)?;
        }
        scores = regrouped(scores.affine(None, self.mask.get(frame, self.keys)?.as_ref())?, 1)?;
        let weights = self.axes.apply(&scores, Array::softmax)?;
        let weights = if self.guarded { without_nan(&weights)? } else { weights };
        weights.matmul(&self.values.repeated(frame)?.widen()?)
    }

    /// The keys and values with the queries' rank and batch, and as few heads as possible.
    fn keys_and_values(&self, frame: &Frame) -> Result<Option<[Array; 2]>> {
        let q = &frame[self.queries];
        let shared = |heads: Heads| match *q.shape() {
            [_, count, _, _] => heads.shared_by(frame, count),
            _ => None,
        };
        let (k, v, divides_heads) = match (shared(self.keys), shared(self.values)) {
            (Some(k), Some(v)) if k.shape()[1] == v.shape()[1] => (k.clone(), v.clone(), true),
            _ => {
                let keys = self.transposed_keys(frame)?;
                let keys = if keys.rank() < 2 { keys } else { keys.matrix_transpose()? };
                let is_one_head = keys.rank() == 4 && keys.shape()[1] == 1;
                (keys, self.values.repeated(frame)?, is_one_head)
            }
        };
        let rank = q.rank();
        let same = if divides_heads { 1 } else { q.rank() - 2 };
        let fits = [&k, &v].iter().all(|x| x.rank() == rank && x.size() > 0)
            && k.shape()[..rank - 1] == v.shape()[..rank - 1]
            && k.shape()[..same] == q.shape()[..same]
            && k.dim(-1)? == q.dim(-1)?;
        Ok(fits.then_some([k, v]))
    }

    /// The shape in which the masks meet the scores, if regrouping only splits the batch for that.
    fn masked_shape(&self, frame: &Frame, scores: &[i64]) -> Option<Shape> {
        let Some([grouped, ungrouped]) = self.regrouping else { return Some(scores.into()) };
        let resolve =
            |target: &[i64], dims: &[i64]| shape::reshaped(dims, &copy_zeros(target, dims).ok()?).ok();
        let grouped = resolve(&frame[grouped], scores)?;
        let splits_batch = scores.len() == 3 && grouped.len() == 4 && grouped[2..] == scores[1..];
        (splits_batch && *resolve(&frame[ungrouped], &grouped)? == *scores).then_some(grouped)
    }

    /// `None` if MLX's fused call lacks these shapes.
    fn in_one_call(&self, frame: &Frame) -> Result<Option<Array>> {
        let q = &frame[self.queries];
        let rank = frame[self.queries].rank();
        let is_plain = (2..=4).contains(&rank) && q.size() > 0 && q.dtype() != DType::F64;
        if !is_plain || q.axis(self.axes.axis).ok() != Some(rank - 1) {
            return Ok(None);
        }
        let scale = self.scales.iter().map(|scale| scale.number(frame)).product::<Option<f64>>();
        let (Some(scale), Some([k, v])) = (scale, self.keys_and_values(frame)?) else { return Ok(None) };
        let rows = &q.shape()[..rank - 1];
        let Some(scores) = self.masked_shape(frame, &[rows, &[k.dim(-2)?]].concat()) else { return Ok(None) };
        let mask = self.mask.get(frame, self.keys)?;
        let condition = self.condition.get(frame, self.keys)?;
        let fits = |mask: &Array| shape::broadcast(&scores, mask.shape()).is_ok_and(|dims| dims == scores);
        if !mask.iter().chain(&condition).all(fits) {
            return Ok(None);
        }
        // A sum cannot stand for a choice, because a hidden score may be NaN or infinite. So the choice
        // needs a boolean mask, and MLX takes no other beside that.
        let replaces_scores = condition.is_some() && !self.adds_fill;
        if replaces_scores && (mask.is_some() || !Array::boolean_masks_replace_scores()) {
            return Ok(None);
        }
        let by_head = |x: &Array| match self.regrouping {
            Some(_) => x.reshape(&[&scores[..2], &x.shape()[1..]].concat()),
            None => x.with_rank(4),
        };
        let y = self.attend(
            [&by_head(q)?, &by_head(&k)?, &by_head(&v)?],
            scale as f32,
            mask.as_ref(),
            condition.as_ref(),
        )?;
        y.reshape(&[rows, &[v.dim(-1)?]].concat()).map(Some)
    }

    /// Attention in which the fill replaces some scores. MLX's kernels differ on a row that is all fill.
    fn attend_where(&self, [q, k, v]: [&Array; 3], scale: f32, condition: &Array) -> Result<Array> {
        let is_visible = if self.keeps { condition.clone() } else { condition.not()? };
        let y = q.attend(k, v, scale, Mask::Array(&is_visible))?;
        let sees_any = is_visible.with_rank(4)?.reduce(Reduction::Max, &[-1], true)?;
        if self.fill == f32::NEG_INFINITY {
            return y.keep_where(&sees_any, if self.guarded { 0.0 } else { f32::NAN });
        }
        // Equal scores weigh all values alike.
        let sums = v.widen()?.reduce(Reduction::Sum, &[2], true)?.repeat_axis(1, 1, q.dim(1)? / v.dim(1)?)?;
        let count = Array::scalar(DType::F32, v.dim(2)?)?;
        fused([&y, &sees_any, &sums, &count], |x| {
            x[0].keep_where(&x[1], x[2].div(&x[3])?.cast(x[0].dtype())?)
        })
    }

    fn attend(
        &self,
        [q, k, v]: [&Array; 3],
        scale: f32,
        mask: Option<&Array>,
        condition: Option<&Array>,
    ) -> Result<Array> {
        let hides = self.guarded && self.keeps && self.fill == f32::NEG_INFINITY && mask.is_none();
        let mask = match condition {
            Some(condition) if hides => Some(condition.clone()),
            Some(condition) => return self.attend_where([q, k, v], scale, condition),
            None => mask.cloned(),
        };
        let Some(mask) = &mask else { return q.attend(k, v, scale, Mask::None) };
        // A sink below every finite mask takes all the weight of a row that is hidden wholly, which
        // gives the guard's zeros without another kernel. Only a boolean mask leaves float16 room for one.
        let sink = match q.dtype() {
            _ if !self.guarded => return q.attend(k, v, scale, Mask::Array(mask)),
            DType::F16 if !hides => return without_nan(&q.attend(k, v, scale, Mask::Array(mask))?),
            DType::F16 => -6e4,
            _ => 1.1 * LOWEST_MASK,
        };
        let sinks = Array::from_tensor(&Tensor::vector(q.dtype(), (0..q.dim(1)?).map(|_| sink)))?;
        q.attend_with_sinks(k, v, scale, Mask::Array(mask), Some(&sinks))
    }
}
