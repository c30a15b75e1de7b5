//! `GroupQueryAttention`: rotation, the cache update and attention in one node.

use super::core::{Attention, Extent, Stage, scale_attribute};
use super::sliding_cache::{Resident, SlidingCache};
use crate::ops::common::{MICROSOFT, UP_TO_FLOAT32, optional_pair, positive, runs};
use crate::ops::prelude::*;
use crate::ops::transformer::cache_format::CacheFormat;
use crate::ops::transformer::heads::{merge_heads, split_heads};
use crate::ops::transformer::kv_cache::{Write, write_rows};
use crate::ops::transformer::rotary::rotation::{Positions, Rotation};

pub const OPERATORS: &[Operator] = &[op("GroupQueryAttention", 1.., group_query_attention)
    .domain(MICROSOFT)
    .limits("No scores as an output with `sliding_window_cache`")];

/// The queries, keys and values by head.
#[derive(Clone, Copy)]
struct Projections {
    query: Operand<Array>,
    /// Absent if `query` holds all three.
    key_and_value: Option<[Operand<Array>; 2]>,
    heads: i64,
    key_heads: i64,
    /// For the queries and for the keys, a gain and an epsilon.
    norms: Option<[(Operand<Array>, f32); 2]>,
}

impl Projections {
    fn bind(node: &mut Binder) -> Result<Self> {
        let epsilon = node.attr_or("qk_norm_epsilon", 1e-6)?;
        let epsilons = [node.attr_or("q_norm_epsilon", epsilon)?, node.attr_or("k_norm_epsilon", epsilon)?];
        Ok(Self {
            query: node.tensor(0, UP_TO_FLOAT32)?,
            key_and_value: optional_pair(node, 1)?,
            heads: positive(node, "num_heads")?,
            key_heads: positive(node, "kv_num_heads")?,
            norms: optional_pair(node, 14)?.map(|[q, k]| [(q, epsilons[0]), (k, epsilons[1])]),
        })
    }

    fn rotated(&self, frame: &Frame, rotate: impl Fn(&Array) -> Result<Array>) -> Result<[Array; 3]> {
        let Self { heads, key_heads, .. } = *self;
        let [q, k, v] = match self.key_and_value {
            Some([k, v]) => [
                split_heads(&frame[self.query], heads)?,
                split_heads(&frame[k], key_heads)?,
                split_heads(&frame[v], key_heads)?,
            ],
            None => {
                let all = split_heads(&frame[self.query], heads + 2 * key_heads)?;
                // For one token, rotating the values too costs less than the view that leaves them out.
                let both = if all.dim(2)? == 1 {
                    all.clone()
                } else {
                    all.slice_axis(1, Span::new(0, heads + key_heads))?
                };
                let v = all.slice_axis(1, Span::new(heads + key_heads, key_heads))?;
                if self.norms.is_none() {
                    let both = rotate(&both)?;
                    return Ok([
                        both.slice_axis(1, Span::new(0, heads))?,
                        both.slice_axis(1, Span::new(heads, key_heads))?,
                        v,
                    ]);
                }
                [
                    both.slice_axis(1, Span::new(0, heads))?,
                    both.slice_axis(1, Span::new(heads, key_heads))?,
                    v,
                ]
            }
        };
        let finish = |x: &Array, index: usize| match self.norms.map(|norms| norms[index]) {
            Some((gain, epsilon)) => rotate(&x.rms_norm(Some(&frame[gain]), epsilon)?),
            None => rotate(x),
        };
        Ok([finish(&q, 0)?, finish(&k, 1)?, v])
    }
}

/// A cache of `capacity` rows: `past`, grown if it is shorter, with a write for each batch entry.
fn updated(past: Option<&Array>, new: &Array, writes: &[Write], capacity: i64) -> Result<Array> {
    let [batch, heads, length, size] = new.dims()?;
    let mut past = match past {
        Some(past) => past.clone(),
        None => new.slice_axis(2, Span::new(0, 0))?,
    };
    let held = past.dim(2)?;
    ensure!(past.shape() == [batch, heads, held, size], "the cache {past} does not fit the new rows {new}");
    for Write { position, .. } in writes {
        ensure!(*position <= held, "the cache {past} does not hold {position} earlier tokens");
    }
    let appending = Write { position: held, rows: Span::new(0, length) };
    if held + length == capacity && length > 0 && writes.iter().all(|&write| write == appending) {
        // The first rows would otherwise stay a view, and keep the whole projection until the run ends.
        return if held == 0 {
            new.contiguous()
        } else {
            Array::concat(&[&past.slice_axis(2, Span::new(0, held))?, new], 2)
        };
    }
    if held < capacity {
        past = past
            .slice_axis(2, Span::new(0, held))?
            .pad(&[(0, 0), (0, 0), (0, capacity - held), (0, 0)], 0)?;
    }
    write_rows(&past, new, 2, writes)
}

/// The formats of the keys' cache and of the values'.
fn cache_formats(node: &mut Binder) -> Result<[CacheFormat; 2]> {
    let stored = node.dtype(3).or_else(|_| node.output_dtype(1)).or_else(|_| node.dtype(0))?;
    let element = match (stored, node.attr_or("kv_cache_bit_width", 0i64)?) {
        (DType::U8, 4) => DType::I4,
        (DType::I8 | DType::F8E4M3FN, 4) => bail!("a 4-bit cache must be uint8"),
        _ => stored,
    };
    Ok([CacheFormat::bind(node, "k", element, 12)?, CacheFormat::bind(node, "v", element, 13)?])
}

/// Attends to caches whose rows have moved or are quantized. `resident` has the keys and the values for
/// each run of equal extents, and `decode` makes floats of those in sight.
fn attend_to_resident(
    attention: Attention,
    q: &Array,
    resident: [Vec<Resident>; 2],
    extents: &[Extent],
    stage: Option<Stage>,
    decode: impl Fn(usize, &Array) -> Result<Array>,
) -> Result<Vec<Array>> {
    let mask = attention.mask.map(|mask| mask.with_rank(4)).transpose()?;
    if let Some(mask) = &mask {
        let covers = extents.iter().all(|extent| extent.keys <= mask.shape()[3]);
        ensure!(
            covers && [1, q.dim(0)?].contains(&mask.dim(0)?),
            "the mask {mask} does not fit the sequences"
        );
    }
    let mut results = Vec::new();
    for (index, (&extent, entry, count)) in runs(extents).enumerate() {
        let entries = Span::new(entry, count);
        let low = if stage.is_some() { 0 } else { attention.in_sight(extent, q.dim(2)?).0 };
        let rows = |part: usize| decode(part, &resident[part][index].starting_at(low)?);
        // Its columns go by position, wherever the keys are stored.
        let columns = |mask: &Array| {
            let ours = if mask.dim(0)? == 1 { mask.clone() } else { mask.slice_axis(0, entries)? };
            ours.slice_axis(3, Span::new(low, mask.dim(3)? - low))
        };
        let mask = mask.as_ref().map(columns).transpose()?;
        let attention = Attention { mask: mask.as_ref(), ..attention };
        let operands = [&q.slice_axis(0, entries)?, &rows(0)?, &rows(1)?];
        results.push(attention.apply(operands, &vec![extent.starting_at(low); count as usize], stage)?);
    }
    let joined = |index| Array::concat(&results.iter().map(|run: &Vec<_>| &run[index]).collect_vec(), 0);
    (0..=usize::from(stage.is_some())).map(joined).collect()
}

fn group_query_attention(node: &mut Binder) -> Bound {
    let projections = Projections::bind(node)?;
    let caches = |node: &mut Binder| anyhow::Ok([node.tensor(3, ANY)?, node.tensor(4, ANY)?]);
    let past = (node.has(3) || node.has(4)).then(|| caches(node)).transpose()?;
    let formats = cache_formats(node)?;
    let is_quantized = formats.iter().any(CacheFormat::is_quantized);
    let last_positions = node.ints(5)?;
    let total = node.ints(6)?;
    let counts = node.optional_ints(16)?;
    let bias = node.optional_tensor(10, UP_TO_FLOAT32)?;
    let sinks = node.optional_tensor(11, UP_TO_FLOAT32)?;
    let scale = scale_attribute(node)?;
    let softcap = node.attr_or("softcap", 0f32)?.max(0.0);
    let before =
        Some(node.attr_or("local_window_size", -1i64)?).filter(|&size| size >= 0).map(|size| size - 1);
    let after = node.attr_or("causal", true)?.then_some(0);
    let is_smooth = node.attr_or("smooth_softmax", 0i64)? == 1;
    let stage = match node.attr_or("qk_output", 0i64)? {
        1 => node.wants_output(3).then_some(Stage::Masked),
        2 => node.wants_output(3).then_some(Stage::Weights),
        _ => None,
    };
    node.wants_output(2);
    let mut sliding = None;
    if node.attr_or("sliding_window_cache", false)? {
        let before = before.filter(|&before| before >= 0);
        let window = before.context("sliding_window_cache needs a positive local_window_size")? + 1;
        ensure!(stage.is_none(), "sliding_window_cache cannot be combined with qk_output");
        sliding = Some((past.context("sliding_window_cache needs a past")?, window));
    }

    let interleaved = node.attr_or("rotary_interleaved", false)?;
    let rotation =
        if node.attr_or("do_rotary", false)? { Some(Rotation::bind(node, 7, interleaved)?) } else { None };
    let positions = if rotation.is_some() { node.optional_tensor(9, INDEX)? } else { None };
    (7..=9).for_each(|index| node.ignore_input(index));

    let lowering = node.computes(move |frame| {
        let [batch, length, _] = frame[projections.query].dims()?;
        let last_positions = &frame[last_positions];
        let counts = frame.get(counts);
        let &[total @ 1..=0x7fff_ffff] = frame[total].as_slice() else {
            bail!("total_sequence_length must be one positive number")
        };
        let capacity = past.map_or(Ok(0), |[keys, _]| frame[keys].dim(2))?.max(total);
        ensure!(
            last_positions.len() as i64 == batch && counts.is_none_or(|counts| counts.len() as i64 == batch),
            "there must be a length for each of {batch} sequences"
        );
        let extent = |(entry, &last): (usize, &i64)| {
            ensure!((0..capacity).contains(&last), "seqlens_k[{entry}] = {last} is outside [0, {capacity})");
            let most = length.min(last + 1);
            let count = counts.map_or(most, |counts| counts[entry]);
            ensure!((0..=most).contains(&count), "query_seqlens[{entry}] = {count} is outside [0, {most}]");
            Ok(Extent { first: last + 1 - count, keys: last + 1 })
        };
        let extents: Vec<_> = last_positions.iter().enumerate().map(extent).try_collect()?;

        let firsts = extents.iter().map(|extent| extent.first).collect_vec();
        let [q, k, v] = projections.rotated(frame, |x| {
            let Some(rotation) = rotation else { return Ok(x.clone()) };
            let rotate =
                |positions: Positions| rotation.apply(frame, x, rotation.width(frame)?, Some(positions));
            match frame.get(positions) {
                None => rotate(Positions::From(&firsts)),
                // A first prompt counts up from the first position given.
                Some(given) if total == length && counts.is_none() => {
                    let flat = given.reshape(&[-1])?.slice_axis(0, Span::new(0, 1))?;
                    match given.is_on_host() {
                        true => rotate(Positions::From(&given.read_back()?.ints()[..1])),
                        false => rotate(Positions::After(&flat)),
                    }
                }
                Some(given) => rotate(Positions::Each(&given.slice_axis(1, Span::new(0, length))?)),
            }
        })?;

        // A layer that shares another's cache brings no keys of its own.
        let added = k.dim(2)?;
        ensure!(added == length || added == 0, "the keys {k} do not match the queries {q}");
        let new_keys = formats[0].encode(frame, &k)?;
        let new_values = formats[1].encode(frame, &v)?;
        let mut resident = None;
        let [keys, values] = if let Some(([keys, values], window)) = sliding {
            let cache = SlidingCache::new(frame[keys].dim(2)?, window)?;
            let (keys, resident_keys) = cache.advance(&frame[keys], &new_keys, &extents)?;
            let (values, resident_values) = cache.advance(&frame[values], &new_values, &extents)?;
            resident = Some([resident_keys, resident_values]);
            [keys, values]
        } else {
            let write = |extent: &Extent| {
                let count = if counts.is_some() { added.min(extent.keys - extent.first) } else { added };
                Write { position: extent.first, rows: Span::new(0, count) }
            };
            let writes = extents.iter().map(write).collect_vec();
            let rows_in_use = extents.iter().map(|extent| extent.keys).max().unwrap_or(0);
            for &cache in past.iter().flatten() {
                frame[cache].note_rows_in_use(rows_in_use, frame[cache].dim(2)?);
            }
            [
                updated(past.map(|[keys, _]| &frame[keys]), &new_keys, &writes, capacity)?,
                updated(past.map(|[_, values]| &frame[values]), &new_values, &writes, capacity)?,
            ]
        };
        if is_quantized && resident.is_none() {
            let in_use = |cache: &Array| -> Result<Vec<_>> {
                let of_run = |(extent, entry, entries): (&Extent, i64, i64)| {
                    let count = if stage.is_some() { total } else { extent.keys };
                    Resident::of(cache, Span::new(entry, entries), 0, count)
                };
                runs(&extents).map(of_run).collect()
            };
            resident = Some([in_use(&keys)?, in_use(&values)?]);
        }

        let zeros = if is_smooth { Some(Array::full(&[projections.heads], q.dtype(), 0)?) } else { None };
        let mask = frame.get(bias);
        let sinks = frame.get(sinks).or(zeros.as_ref());
        let attention = Attention { scale, softcap, before, after, mask, sinks, may_hide_all: false };
        let in_use = |cache: &Array| {
            if stage.is_some() { cache.slice_axis(2, Span::new(0, total)) } else { Ok(cache.clone()) }
        };
        let decode = |part: usize, rows: &Array| formats[part].decode(frame, rows, [&k, &v][part]);
        let mut results = match resident {
            Some(resident) if batch > 0 => {
                attend_to_resident(attention, &q, resident, &extents, stage, decode)?
            }
            // An empty batch has no rows to decode.
            Some(_) => attention.apply([&q, &k, &v], &extents, stage)?,
            None => attention.apply([&q, &in_use(&keys)?, &in_use(&values)?], &extents, stage)?,
        };
        results.splice(..1, [merge_heads(&results[0])?, keys, values]);
        if stage == Some(Stage::Masked) {
            // Hidden keys are reported as zero.
            results[3] = results[3].keep_where(&results[3].not_equal(f32::NEG_INFINITY)?, 0)?;
        }
        Ok(results)
    })?;
    Ok(match past {
        Some([keys, values]) => lowering.updating(keys, 1).updating(values, 2),
        None => lowering,
    })
}
