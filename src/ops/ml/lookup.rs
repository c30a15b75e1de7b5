//! Operators that look labels and n-grams up in a table.

use std::collections::HashMap;

use super::preprocess::ML;
use crate::mlx::IndexTuples;
use crate::ops::prelude::*;

pub const OPERATORS: &[Operator] = &[
    op("LabelEncoder", 2.., label_encoder).domain(ML).limits("Not strings"),
    op("OneHotEncoder", 1.., one_hot_encoder).domain(ML).limits("Not strings"),
    op("TfIdfVectorizer", 9.., tf_idf_vectorizer).limits("Not strings"),
];

/// A map that the device searches.
#[derive(Clone, Copy)]
struct Table {
    keys: Operand<Array>,
    values: Operand<Array>,
}

impl Table {
    /// Of entries with equal keys, the first counts.
    fn new(
        node: &mut Binder,
        (from, to): (DType, DType),
        entries: impl Iterator<Item = (Number, Number)>,
        default: Number,
    ) -> Result<Self> {
        let is_nan = |number: &Number| number.to_f64().is_nan();
        let order = |a: &Number, b: &Number| a.partial_cmp(b).unwrap_or(is_nan(a).cmp(&is_nan(b)));
        let (keys, values): (Vec<_>, Vec<_>) = entries.sorted_by(|a, b| order(&a.0, &b.0)).unzip();
        Ok(Self {
            keys: node.literal(Tensor::vector(from, keys))?,
            values: node.literal(Tensor::vector(to, values.into_iter().chain([default])))?,
        })
    }

    /// Maps int64 keys to int64 values.
    fn of_ints(node: &mut Binder, entries: impl Iterator<Item = (i64, i64)>, default: i64) -> Result<Self> {
        let entries = entries.map(|(key, value)| (key.into(), value.into()));
        Self::new(node, (DType::I64, DType::I64), entries, default.into())
    }

    fn get(self, frame: &Frame, x: &Array) -> Result<Array> {
        x.cast(frame[self.keys].dtype())?.map_keys(&frame[self.keys], &frame[self.values])
    }
}

/// The attribute `{prefix}_tensor`, `{prefix}_int64s` or `{prefix}_floats`.
fn listed(node: &mut Binder, prefix: &str) -> Result<Tensor> {
    let tensor = node.optional_attr(&format!("{prefix}_tensor"))?;
    let ints = node.optional_attr::<Vec<i64>>(&format!("{prefix}_int64s"))?;
    let floats = node.optional_attr::<Vec<f32>>(&format!("{prefix}_floats"))?;
    (ints.map(|ints| Tensor::vector(DType::I64, ints)))
        .or(floats.map(|floats| Tensor::vector(DType::F32, floats)))
        .or(tensor)
        .with_context(|| format!("it has no numeric {prefix}"))
}

fn label_encoder(node: &mut Binder) -> Bound {
    let x = node.tensor(0, NUMERIC)?;
    let from = node.dtype(0)?;
    let to = node.output_dtype(0)?;
    let keys = listed(node, "keys")?;
    let values = listed(node, "values")?;
    ensure!(keys.size() == values.size(), "it has {} keys for {} values", keys.size(), values.size());
    let int = node.attr_or("default_int64", -1i64)?;
    let float = node.attr_or("default_float", -0f32)?;
    let default = node.optional_attr::<Tensor>("default_tensor")?.and_then(|tensor| tensor.numbers().next());
    let default = default.unwrap_or(if to.is_float() { float.into() } else { int.into() });
    node.ignore_attr("default_string");
    let finds_nan = node.version() >= 4;
    let entries = keys.numbers().zip(values.numbers()).filter(|(key, _)| finds_nan || !key.to_f64().is_nan());
    let table = Table::new(node, (from, to), entries, default)?;
    node.computes(move |frame| table.get(frame, &frame[x]))
}

fn one_hot_encoder(node: &mut Binder) -> Bound {
    let x = node.tensor(0, NUMERIC)?;
    let categories = node.attr::<Vec<i64>>("cats_int64s")?;
    let allows_unknown = node.attr_or("zeros", true)?;
    let count = categories.len() as i64;
    let table = Table::of_ints(node, (0..count).rev().map(|at| (categories[at as usize], at)), -1)?;
    node.computes(move |frame| {
        let found = table.get(frame, &frame[x])?;
        if !allows_unknown {
            found.less(0)?.fail_if_any("a category is unknown, and zeros = 0")?;
        }
        let zeros = Array::full(&[found.shape(), &[count]].concat(), DType::F32, 0)?;
        if count == 0 {
            return Ok(zeros);
        }
        // An unknown category writes a zero to the last column.
        let found = found.unsqueeze(-1)?;
        let ones = found.greater_equal(0)?.cast(DType::F32)?;
        zeros.scatter(&IndexTuples::along(&found, zeros.shape(), -1)?, &ones, None)
    })
}

/// A tree of n-grams. Token 0 is any that the pool lacks, and state 0 is where all misses stay.
struct Trie {
    tokens: HashMap<i64, i64>,
    /// This maps `state * stride + token` to the next state.
    edges: HashMap<i64, i64>,
    stride: i64,
    /// The state in which each n-gram of the pool ends.
    ends: Vec<i64>,
}

impl Trie {
    const ROOT: i64 = 1;

    /// `starts` says where the 1-grams, 2-grams and so on begin in `pool`.
    fn new(pool: &[i64], starts: &[i64]) -> Result<Self> {
        let tokens: HashMap<_, _> = pool.iter().copied().unique().zip(1..).collect();
        let stride = tokens.len() as i64 + 1;
        let mut edges = HashMap::new();
        let mut ends = Vec::new();
        let bounds = starts.iter().map(|&start| start as usize).chain([pool.len()]).tuple_windows();
        for (length, (start, end)) in (1..).zip(bounds) {
            let grams = pool.get(start..end).filter(|grams| grams.len() % length == 0);
            for gram in grams.context("ngram_counts does not fit the pool")?.chunks(length) {
                ends.push(gram.iter().fold(Self::ROOT, |state, token| {
                    let fresh = Self::ROOT + 1 + edges.len() as i64;
                    *edges.entry(state * stride + tokens[token]).or_insert(fresh)
                }));
            }
        }
        ensure!(ends.iter().all_unique(), "the pool repeats an n-gram");
        Ok(Self { tokens, edges, stride, ends })
    }
}

/// An n-gram's scratch: three lookups and their arithmetic, all of which Metal holds until the piece ends.
const GRAM_BYTES: usize = 96;

fn tf_idf_vectorizer(node: &mut Binder) -> Bound {
    let x = node.tensor(0, INDEX)?;
    let (counts, weighs) =
        node.choice("mode", &[("TF", (true, false)), ("IDF", (false, true)), ("TFIDF", (true, true))])?;
    let shortest: i64 = node.attr("min_gram_length")?;
    let longest: i64 = node.attr("max_gram_length")?;
    let starts: Vec<i64> = node.attr("ngram_counts")?;
    let columns: Vec<i64> = node.attr("ngram_indexes")?;
    let skips: i64 = node.attr("max_skip_count")?;
    let pool: Vec<i64> = node.attr("pool_int64s")?;
    let valid = 0 < shortest && shortest <= longest && longest <= starts.len() as i64 && skips >= 0;
    ensure!(valid, "the n-gram lengths or max_skip_count are out of range");
    ensure!(columns.iter().all(|&at| (0..i32::MAX.into()).contains(&at)), "ngram_indexes is out of range");
    let width = columns.iter().max().context("ngram_indexes is empty")? + 1;
    let weights = node.optional_attr::<Vec<f32>>("weights")?.filter(|weights| weighs && !weights.is_empty());
    let weights = weights.unwrap_or_else(|| vec![1.0; columns.len()]);

    let Trie { tokens, edges, stride, ends } = Trie::new(&pool, &starts)?;
    ensure!(
        ends.len() <= columns.len().min(weights.len()),
        "ngram_indexes or weights does not cover the pool"
    );
    let tokens = Table::of_ints(node, tokens.into_iter(), 0)?;
    let edges = Table::of_ints(node, edges.into_iter(), 0)?;
    let weights = ends.iter().zip(weights).map(|(&state, weight)| (state.into(), weight.into()));
    let weights = Table::new(node, (DType::I64, DType::F32), weights, 0.into())?;
    // Misses go to one more column, which is then dropped.
    let columns = Table::of_ints(node, ends.into_iter().zip(columns), width)?;
    let count = move |frame: &Frame, texts: &Array| {
        let tokens = tokens.get(frame, texts)?;
        let [rows, length] = tokens.dims()?;
        let first = edges.get(frame, &tokens.add(Trie::ROOT * stride)?)?;
        let mut found = vec![first.slice_axis(1, Span::new(0, if shortest == 1 { length } else { 0 }))?];
        for step in 1..=skips.min(length) + 1 {
            let mut states = first.clone();
            for size in (2..=longest).take_while(|size| (size - 1) * step < length) {
                let left = length - (size - 1) * step;
                let next = tokens.slice_axis(1, Span::new(length - left, left))?;
                states =
                    edges.get(frame, &states.slice_axis(1, Span::new(0, left))?.mul(stride)?.add(next)?)?;
                if size >= shortest {
                    found.push(states.clone());
                }
            }
        }
        let found = Array::concat(&found.iter().collect_vec(), 1)?;
        let zeros = Array::full(&[rows, width + 1], DType::F32, 0)?;
        let hits = IndexTuples::along(&columns.get(frame, &found)?, zeros.shape(), 1)?;
        let totals = zeros.scatter(&hits, &weights.get(frame, &found)?, counts.then_some(Reduction::Sum))?;
        totals.slice_axis(1, Span::new(0, width))
    };
    node.computes(move |frame| {
        let x = &frame[x];
        let texts = x.with_rank(2)?;
        let [rows, length] = texts.dims()?;
        let grams = length.saturating_mul(longest).saturating_mul(skips.min(length) + 1);
        let scratch_bytes = (4 * width as usize).saturating_add((grams as usize).saturating_mul(GRAM_BYTES));
        let totals =
            Array::by_samples(rows, scratch_bytes, |span| count(frame, &texts.slice_axis(0, span)?))?;
        if x.rank() == 2 { Ok(totals) } else { totals.reshape(&[width]) }
    })
}
