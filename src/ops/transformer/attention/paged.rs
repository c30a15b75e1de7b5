//! `PagedAttention`: packed sequences whose keys and values lie in the pages of one shared cache.

use super::core::{Attention, Extent, scale_attribute};
use super::packed::sequence_lengths;
use crate::mlx::Patch;
use crate::ops::common::{MICROSOFT, UP_TO_FLOAT32, optional_pair, positive};
use crate::ops::prelude::*;
use crate::ops::transformer::cache_format::CacheFormat;
use crate::ops::transformer::heads::{merge_heads, split_heads};
use crate::ops::transformer::rotary::rotation::{Positions, Rotation};

pub const OPERATORS: &[Operator] = &[op("PagedAttention", 1.., paged_attention)
    .domain(MICROSOFT)
    .limits("New rows reach a cache only through its output; lengths and pages out of range are errors")];

/// Stands for a page or a slot that is not in the cache.
const UNMAPPED: i64 = -1;

/// The queries, keys and values of all tokens, as `[1, heads, tokens, size]`.
struct Projections {
    query: Operand<Array>,
    key: Option<Operand<Array>>,
    value: Option<Operand<Array>>,
    heads: i64,
    key_heads: i64,
    norms: Option<[Operand<Array>; 2]>,
    epsilon: f32,
    rotation: Option<Rotation>,
    /// The first element of a head that is rotated.
    rotary_offset: i64,
}

impl Projections {
    fn bind(node: &mut Binder) -> Result<Self> {
        let interleaved = node.attr_or("rotary_interleaved", false)?;
        let rotation = if node.attr_or("do_rotary", false)? {
            Some(Rotation::bind(node, 8, interleaved)?)
        } else {
            None
        };
        (8..=9).for_each(|index| node.ignore_input(index));
        let rotary_offset = node.attr_or("rotary_offset", 0)?;
        ensure!((0..=i32::MAX.into()).contains(&rotary_offset), "rotary_offset is out of range");
        Ok(Self {
            query: node.tensor(0, UP_TO_FLOAT32)?,
            key: node.optional_tensor(1, UP_TO_FLOAT32)?,
            value: node.optional_tensor(2, UP_TO_FLOAT32)?,
            heads: positive(node, "num_heads")?,
            key_heads: positive(node, "kv_num_heads")?,
            norms: optional_pair(node, 12)?,
            epsilon: node.attr_or("qk_norm_epsilon", 1e-6)?,
            rotation,
            rotary_offset,
        })
    }

    /// A latent cache has no values of its own.
    fn rotated(&self, frame: &Frame, positions: &Array) -> Result<(Array, Array, Option<Array>)> {
        let Self { heads, key_heads, .. } = *self;
        let split = |x: Operand<Array>, heads| split_heads(&frame[x].unsqueeze(0)?, heads);
        let (q, k, v) = match self.key {
            Some(key) => {
                let v = self.value.map(|value| split(value, key_heads)).transpose()?;
                (split(self.query, heads)?, split(key, key_heads)?, v)
            }
            None => {
                let all = split(self.query, heads + 2 * key_heads)?;
                let part = |start, count| all.slice_axis(1, Span::new(start, count));
                (part(0, heads)?, part(heads, key_heads)?, Some(part(heads + key_heads, key_heads)?))
            }
        };
        let fits = k.shape()[2..] == q.shape()[2..] && v.as_ref().is_none_or(|v| v.shape() == k.shape());
        ensure!(fits, "the queries {q} do not fit the keys {k} and the values");
        let finish = |x: Array, index: usize| {
            let x = match self.norms {
                Some(gains) => x.rms_norm(Some(&frame[gains[index]]), self.epsilon)?,
                None => x,
            };
            let Some(rotation) = self.rotation else { return Ok(x) };
            let kept = x.slice_axis(3, Span::new(0, self.rotary_offset))?;
            let rest = x.slice_axis(3, Span::new(self.rotary_offset, x.dim(3)? - self.rotary_offset))?;
            let rest =
                rotation.apply(frame, &rest, rotation.width(frame)?, Some(Positions::Each(positions)))?;
            Array::concat(&[&kept, &rest], 3)
        };
        Ok((finish(q, 0)?, finish(k, 1)?, v))
    }
}

/// Which page of the cache holds each part of each sequence.
struct PageTable {
    pages: Vec<i64>,
    pages_per_sequence: i64,
    page_count: i64,
    page_size: i64,
}

impl PageTable {
    fn new(table: &Tensor, cache: &Array, batch: usize) -> Result<Self> {
        let [page_count, page_size, _, _] = cache.dims()?;
        ensure!(page_size > 0, "the pages of the cache {cache} are empty");
        let &[rows, pages_per_sequence] = table.shape() else { bail!("block_table is not a matrix") };
        ensure!(rows as usize == batch, "block_table does not have a row for each of {batch} sequences");
        Ok(Self { pages: table.ints(), pages_per_sequence, page_count, page_size })
    }

    /// A sequence's page by its index. Those that no query sees are never asked for, and may be stale.
    fn page(&self, sequence: usize, index: i64) -> Result<i64> {
        ensure!(index < self.pages_per_sequence, "sequence {sequence} is longer than its row of block_table");
        let page = self.pages[sequence * self.pages_per_sequence as usize + index as usize];
        let count = self.page_count;
        ensure!((UNMAPPED..count).contains(&page), "block_table names block {page}, but there are {count}");
        Ok(page)
    }

    fn slot(&self, sequence: usize, position: i64) -> Result<i64> {
        let page = self.page(sequence, position / self.page_size)?;
        Ok(if page == UNMAPPED { UNMAPPED } else { page * self.page_size + position % self.page_size })
    }
}

/// `[pages, page size, heads, size]`.
#[derive(Clone, Copy)]
struct Cache {
    past: Operand<Array>,
    format: CacheFormat,
}

impl Cache {
    fn bind(node: &mut Binder, part: &str, index: usize) -> Result<Self> {
        let stored = node.dtype(index)?;
        let names = [
            ("", stored),
            ("float16", DType::F16),
            ("bfloat16", DType::BF16),
            ("int8", DType::I8),
            ("float8e4m3fn", DType::F8E4M3FN),
            ("int4", DType::I4),
            ("float4e2m1", DType::F4E2M1),
        ];
        let element = node.choice(&format!("{part}_cache_dtype"), &names)?;
        let expected = if element.bits() == 4 { DType::U8 } else { element };
        ensure!(stored == expected, "a cache of {stored} cannot hold {element}");
        Ok(Self {
            past: node.tensor(index, ANY)?,
            format: CacheFormat::bind(node, part, element, index + 11)?,
        })
    }

    /// The cache with each token's row in its slot.
    fn written(&self, frame: &Frame, new: &Array, slots: &[i64]) -> Result<Array> {
        let past = &frame[self.past];
        let [page_count, page_size, heads, size] = past.dims()?;
        let rows = self.format.encode(frame, new)?.transpose(&[0, 2, 1, 3])?;
        ensure!(rows.shape()[2..] == [heads, size], "the cache {past} does not fit the new rows {new}");
        let slot_count = page_count * page_size;
        let mut patches = Vec::new();
        let mut token = 0;
        // Tokens that follow one another within a page share a kernel.
        for run in slots.chunk_by(|slot, next| slot + 1 == *next && next % page_size != 0) {
            let slot = run[0];
            let count = run.len() as i64;
            ensure!(
                (UNMAPPED..slot_count).contains(&slot),
                "slot {slot} is not among the cache's {slot_count}"
            );
            if slot != UNMAPPED {
                let start = Shape::from_slice(&[slot / page_size, slot % page_size, 0, 0]);
                patches.push(Patch { start, rows: rows.slice_axis(1, Span::new(token, count))? });
            }
            token += count;
        }
        past.with_patches(patches)
    }

    /// `rows` of these pages, as `[1, heads, length, size]`.
    fn read(&self, frame: &Frame, present: &Array, pages: &[i64], rows: Span, like: &Array) -> Result<Array> {
        let [_, _, heads, size] = present.dims()?;
        let stored = present.pages(pages)?.reshape(&[1, -1, heads, size])?.slice_axis(1, rows)?;
        self.format.decode(frame, &stored.transpose(&[0, 2, 1, 3])?, like)
    }
}

fn paged_attention(node: &mut Binder) -> Bound {
    let projections = Projections::bind(node)?;
    let is_latent = node.choice("kv_cache_layout", &[("SEPARATE", false), ("LATENT", true)])?;
    let key_cache = Cache::bind(node, "k", 3)?;
    let value_cache = if is_latent { None } else { Some(Cache::bind(node, "v", 4)?) };
    let value_size: i64 = node.attr_or("v_head_size", 0)?;
    if is_latent {
        ensure!(node.has(1) && !node.has(2), "a latent cache takes keys and no values");
        node.ignore_attr("v_quant_type");
        node.ignore_attr("v_cache_dtype");
    } else {
        ensure!(node.has(1) == node.has(2), "keys and values come together");
    }
    let bounds = node.ints(5)?;
    let held = node.ints(6)?;
    let table = node.host_tensor(7, INDEX)?;
    let slots = node.optional_ints(10)?;
    let sinks = node.optional_tensor(11, UP_TO_FLOAT32)?;
    // It only bounds the lengths, which are known here.
    node.ignore_input(16);
    let scale = scale_attribute(node)?;
    let softcap = node.attr_or("softcap", 0f32)?.max(0.0);
    let before =
        Some(node.attr_or("local_window_size", -1i64)?).filter(|&size| size > 0).map(|size| size - 1);
    let after = node.attr_or("is_causal", true)?.then_some(0);
    node.wants_output(if is_latent { 1 } else { 2 });

    let lowering = node.computes(move |frame| {
        let [tokens, _] = frame[projections.query].dims()?;
        let lengths = sequence_lengths(&frame[bounds], tokens)?;
        let held = &frame[held];
        let fits = held.len() == lengths.len() && held.iter().all(|&count| count >= 0);
        ensure!(fits, "past_seqlens must be a length for each of {} sequences", lengths.len());
        let table = PageTable::new(&frame[table], &frame[key_cache.past], lengths.len())?;
        let mut positions = Vec::new();
        let mut own_slots = Vec::new();
        for (sequence, (&first, &length)) in held.iter().zip(&lengths).enumerate() {
            for position in first..first + length {
                positions.push(position);
                own_slots.push(table.slot(sequence, position)?);
            }
        }
        let slots = frame.get(slots).unwrap_or(&own_slots);
        ensure!(slots.len() as i64 == tokens, "slot_mapping must have a slot for each of {tokens} tokens");

        let positions = Array::from_tensor(&Tensor::new(DType::I32, &[1, tokens], positions)?)?;
        let (q, k, v) = projections.rotated(frame, &positions)?;
        let value_size = if value_size == 0 { k.dim(3)? } else { value_size };
        ensure!(
            (1..=k.dim(3)?).contains(&value_size),
            "v_head_size = {value_size} does not fit the keys {k}"
        );
        let mut presents = vec![key_cache.written(frame, &k, slots)?];
        if let Some((cache, v)) = value_cache.zip(v) {
            presents.push(cache.written(frame, &v, slots)?);
            ensure!(
                presents[0].shape()[..2] == presents[1].shape()[..2],
                "the two caches have different pages"
            );
        }

        let attention =
            Attention { scale, softcap, before, after, sinks: frame.get(sinks), ..Default::default() };
        let mut results = vec![Array::full(&[1, 0, projections.heads * value_size], q.dtype(), 0)?];
        for (sequence, &length) in lengths.iter().enumerate().filter(|&(_, &length)| length > 0) {
            let extent = Extent { first: held[sequence], keys: held[sequence] + length };
            let (low, high) = attention.in_sight(extent, length);
            let page_size = table.page_size;
            let pages: Vec<_> = (low / page_size..=(high - 1) / page_size)
                .map(|index| table.page(sequence, index))
                .try_collect()?;
            let rows = Span::new(low % page_size, high - low);
            let readable = pages.iter().map(|&page| page.max(0)).collect_vec();
            let mut keys = key_cache.read(frame, &presents[0], &readable, rows, &k)?;
            let mut values = match value_cache {
                Some(cache) => cache.read(frame, &presents[1], &readable, rows, &k)?,
                None => keys.clone(),
            };
            let mut mask = None;
            if pages.contains(&UNMAPPED) {
                let each = (rows.start..rows.start + rows.len)
                    .map(|row| pages[(row / page_size) as usize] != UNMAPPED);
                let is_mapped = Array::from_tensor(&Tensor::vector(DType::Bool, each))?;
                // The page that was read in their place may hold anything.
                keys = keys.keep_where(&is_mapped.unsqueeze(1)?, 0)?;
                values = values.keep_where(&is_mapped.unsqueeze(1)?, 0)?;
                mask = Some(is_mapped);
            }
            let values = values.slice_axis(3, Span::new(0, value_size))?;
            let queries = q.slice_axis(2, Span::new(frame[bounds][sequence], length))?;
            let attention = Attention { mask: mask.as_ref(), may_hide_all: mask.is_some(), ..attention };
            let y = attention.apply([&queries, &keys, &values], &[extent.starting_at(low)], None)?;
            results.push(merge_heads(&y[0])?);
        }
        let y = Array::concat(&results.iter().collect_vec(), 1)?;
        presents.insert(0, y.reshape(&y.shape()[1..])?);
        Ok(presents)
    })?;
    let lowering = lowering.updating(key_cache.past, 1);
    Ok(match value_cache {
        Some(cache) => lowering.updating(cache.past, 2),
        None => lowering,
    })
}
