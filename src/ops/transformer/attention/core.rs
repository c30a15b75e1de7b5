//! What all attention operators share: from which keys each query sees to the cheapest MLX call.

use crate::mlx::{Mask, fused};
use crate::ops::common::runs;
use crate::ops::prelude::*;

/// Where one batch entry's queries stand among its keys.
#[derive(Clone, Copy, PartialEq)]
pub struct Extent {
    /// The position of the first query.
    pub first: i64,
    /// How many keys are in use. The others are never read, and may hold anything.
    pub keys: i64,
}

impl Extent {
    /// The same queries among the keys from position `start` on.
    pub fn starting_at(self, start: i64) -> Self {
        Self { first: self.first - start, keys: self.keys - start }
    }
}

/// The scores at one point on their way to becoming weights.
#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    Scaled,
    Capped,
    Masked,
    Weights,
}

/// Arrays are `[batch, heads, length, size]`, and the keys and values may have fewer heads.
#[derive(Clone, Copy, Default)]
pub struct Attention<'a> {
    /// By default, one over the root of the head size.
    pub scale: Option<f32>,
    /// Zero for none.
    pub softcap: f32,
    /// How many keys before its own position a query sees, unless it is all.
    pub before: Option<i64>,
    pub after: Option<i64>,
    /// Booleans that keep a score, or floats that are added to it. Its last axis covers the keys in
    /// use, and the others broadcast.
    pub mask: Option<&'a Array>,
    /// Whether the mask may hide every key from a query, whose result is then zero.
    pub may_hide_all: bool,
    pub sinks: Option<&'a Array>,
}

/// The `scale` attribute of ONNX Runtime's operators, where zero stands for the default.
pub fn scale_attribute(node: &mut Binder) -> Result<Option<f32>> {
    Ok(node.optional_attr("scale")?.filter(|&scale| scale != 0.0))
}

impl Attention<'_> {
    /// The result, and then the scores if a stage is wanted. There is an extent for each batch entry.
    pub fn apply(
        &self,
        [q, k, v]: [&Array; 3],
        extents: &[Extent],
        wanted: Option<Stage>,
    ) -> Result<Vec<Array>> {
        let [batch, heads, queries, size] = q.dims()?;
        let [_, key_heads, length, _] = k.dims()?;
        let fits = k.shape() == [batch, key_heads, length, size]
            && v.dims::<4>()?[..3] == k.shape()[..3]
            && key_heads > 0
            && heads % key_heads == 0;
        ensure!(fits, "the queries {q}, keys {k} and values {v} do not fit together");
        ensure!(extents.len() as i64 == batch, "there are {} lengths for a batch of {batch}", extents.len());
        let mask = self.mask.map(|mask| mask.with_rank(4)).transpose()?;
        let used = extents.iter().map(|extent| extent.keys).max().unwrap_or(0);
        if let Some(mask) = &mask {
            let fits = mask
                .shape()
                .iter()
                .zip([batch, heads, queries])
                .all(|(&ours, full)| ours == 1 || ours == full);
            ensure!(
                fits && mask.dim(3)? >= used,
                "the mask {mask} does not fit scores of {:?}",
                [batch, heads, queries, used]
            );
        }
        ensure!(
            self.sinks.is_none_or(|sinks| sinks.shape() == [heads]),
            "there must be a sink for each of {heads} heads"
        );
        if q.size() == 0 || k.size() == 0 || v.size() == 0 {
            let zeros = |last| Array::full(&[batch, heads, queries, last], q.dtype(), 0);
            return Ok(vec![zeros(v.dim(3)?)?, zeros(length)?]);
        }

        let in_sight =
            |extent: &Extent| if wanted.is_some() { (0, length) } else { self.in_sight(*extent, queries) };
        let (start, end) =
            extents.iter().map(in_sight).fold((length, 0), |all, one| (all.0.min(one.0), all.1.max(one.1)));
        let k = k.slice_axis(2, Span::new(start, end - start))?;
        let v = v.slice_axis(2, Span::new(start, end - start))?;
        // Entries of unequal lengths go separately, which needs no mask and reads no unused key.
        let mut results = Vec::new();
        for (extent, entry, entries) in runs(extents) {
            let (low, high) = in_sight(extent);
            let keys = |x: &Array| {
                x.slice_axis(0, Span::new(entry, entries))?.slice_axis(2, Span::new(low - start, high - low))
            };
            let columns = |mask: &Array| {
                let mask = if mask.dim(0)? == 1 {
                    mask.clone()
                } else {
                    mask.slice_axis(0, Span::new(entry, entries))?
                };
                let widened = mask.pad(&[(0, 0), (0, 0), (0, 0), (0, (high - mask.dim(3)?).max(0))], 0)?;
                widened.slice_axis(3, Span::new(low, high - low))
            };
            let mask = mask.as_ref().map(columns).transpose()?;
            let extent = Extent { first: extent.first - low, keys: extent.keys.min(high) - low };
            let operands = [&q.slice_axis(0, Span::new(entry, entries))?, &keys(&k)?, &keys(&v)?];
            results.push(Attention { mask: mask.as_ref(), ..*self }.apply_alike(operands, extent, wanted)?);
        }
        let joined = |index| Array::concat(&results.iter().map(|run: &Vec<_>| &run[index]).collect_vec(), 0);
        (0..results[0].len()).map(joined).collect()
    }

    /// The range of the keys that some query sees.
    pub fn in_sight(&self, Extent { first, keys }: Extent, queries: i64) -> (i64, i64) {
        let low = self.before.map_or(0, |before| first.saturating_sub(before)).clamp(0, keys);
        (low, self.after.map_or(keys, |after| (first + queries).saturating_add(after)).clamp(low, keys))
    }

    /// Attends for batch entries that all have the same extent.
    fn apply_alike(
        &self,
        [q, k, v]: [&Array; 3],
        extent: Extent,
        wanted: Option<Stage>,
    ) -> Result<Vec<Array>> {
        let [batch, heads, queries, size] = q.dims()?;
        let length = k.dim(2)?;
        if length == 0 {
            return Ok(vec![Array::full(&[batch, heads, queries, v.dim(3)?], q.dtype(), 0)?]);
        }
        let scale = self.scale.unwrap_or(1.0 / (size as f32).sqrt());
        let sight = |query| self.in_sight(Extent { first: extent.first + query, ..extent }, 1);
        let earliest = sight(0);
        let latest = sight(queries - 1);
        let sees_all = earliest.1 == length && latest.0 == 0;
        let is_fused = wanted.is_none() && self.softcap == 0.0;
        if is_fused && self.mask.is_none() {
            let is_causal = latest == (0, length) && queries <= length && earliest.1 == length - queries + 1;
            if sees_all || is_causal {
                let mask = if sees_all { Mask::None } else { Mask::Causal };
                return Ok(vec![q.attend_with_sinks(k, v, scale, mask, self.sinks)?]);
            }
        }

        let band = if !sees_all { Some(band((0..queries).map(sight), length)?) } else { None };
        let mask = match (band, self.mask) {
            (Some(band), Some(mask)) if mask.dtype() == DType::Bool => Some(band.and(mask)?),
            (Some(band), Some(mask)) => Some(mask.keep_where(&band, f32::NEG_INFINITY)?),
            (band, mask) => band.or(mask.cloned()),
        };
        let may_be_blind = self.may_hide_all || earliest.0 == earliest.1 || latest.0 == latest.1;
        let sees_any = |mask: &Array| match mask.reduce(Reduction::Max, &[-1], true)? {
            best if best.dtype() == DType::Bool => Ok(best),
            best => best.not_equal(f32::NEG_INFINITY),
        };
        let seeing = match &mask {
            Some(mask) if may_be_blind => Some(sees_any(mask)?),
            _ => None,
        };
        let zero_if_blind =
            |x: Array| seeing.as_ref().map_or(Ok(x.clone()), |seeing| x.keep_where(seeing, 0));
        if is_fused {
            let mask = mask.context("a mask was expected")?;
            let mask =
                if matches!(mask.dtype(), DType::F32 | DType::BF16) { mask.finite_mask()? } else { mask };
            return Ok(vec![zero_if_blind(q.attend_with_sinks(
                k,
                v,
                scale,
                Mask::Array(&mask),
                self.sinks,
            )?)?]);
        }

        // Each key head meets all of its query heads as the rows of one matrix.
        let product = |x: &Array, by_key_head: &Array| {
            let grouped = x.reshape(&[batch, k.dim(1)?, -1, x.dim(3)?])?;
            grouped.matmul(&by_key_head.widen()?)?.reshape(&[batch, heads, queries, -1])
        };
        let scaled = product(&q.widen()?.scale(scale)?, &k.matrix_transpose()?)?;
        let capped = match self.softcap {
            0.0 => scaled.clone(),
            cap => {
                fused([&scaled, &Array::scalar(DType::F32, cap)?], |x| x[0].div(&x[1])?.tanh()?.mul(&x[1]))?
            }
        };
        let masked = match &mask {
            Some(mask) if mask.dtype() == DType::Bool => capped.keep_where(mask, f32::NEG_INFINITY)?,
            mask => capped.affine(None, mask.as_ref())?,
        };
        let weights = zero_if_blind(match self.sinks {
            Some(sinks) => {
                let sinks =
                    sinks.widen()?.reshape(&[heads, 1, 1])?.broadcast_to(&[batch, heads, queries, 1])?;
                Array::concat(&[&masked, &sinks], 3)?.softmax(3)?.slice_axis(3, Span::new(0, length))?
            }
            None => masked.softmax(3)?,
        })?;
        let y = product(
            &weights.slice_axis(3, Span::new(0, extent.keys.max(1)))?,
            &v.slice_axis(2, Span::new(0, extent.keys.max(1)))?,
        )?;
        let scores = wanted.map(|stage| [scaled, capped, masked, weights][stage as usize].clone());
        Ok([y.cast(q.dtype())?].into_iter().chain(scores).collect())
    }
}

/// `[queries, length]`: whether each key is in its query's range.
fn band(ranges: impl Iterator<Item = (i64, i64)>, length: i64) -> Result<Array> {
    let (low, high): (Vec<_>, Vec<_>) = ranges.unzip();
    let column =
        |bounds: Vec<i64>| Array::from_tensor(&Tensor::new(DType::I32, &[bounds.len() as i64, 1], bounds)?);
    fused([&Array::iota(length, DType::I32)?, &column(low)?, &column(high)?], |x| {
        x[0].greater_equal(&x[1])?.and(x[0].less(&x[2])?)
    })
}
