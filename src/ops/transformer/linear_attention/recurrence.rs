//! The recurrence of linear attention, for one token or for a chunk of them at once.
//!
//! With a state `S` of `[key size, value size]`, a token does this:
//!
//! ```text
//! S = exp(decay) * S
//! u = rate * (v - k @ S)    or just v, without the delta rule
//! S = S + outer(k, u)
//! y = scale * q @ S
//! ```

use crate::mlx::formula;
use crate::ops::prelude::*;

/// The tokens in a chunk. Work within a chunk grows with its square, and chunks follow one another.
const CHUNK: i64 = 64;

/// With a decay for each element of a key, a chunk holds every key once for each of its tokens.
const CHUNK_FOR_DECAY_BY_KEY: i64 = 16;

/// So many chunks are prepared together, which bounds the memory that a long prompt takes.
const CHUNKS_AT_ONCE: i64 = 16;

/// Float32 arrays of `[batch, heads, group, tokens, size]`. Only the queries have a group of several.
#[derive(Clone)]
pub struct Tokens {
    pub queries: Array,
    pub keys: Array,
    pub values: Array,
    /// Logarithms, with a size of one or that of a key.
    pub decays: Option<Array>,
    /// With a size of one, for the delta rule.
    pub rates: Option<Array>,
    pub scale: f32,
}

impl Tokens {
    /// Whether a node's tokens have decays, and whether they have rates.
    pub fn update_rule(node: &mut Binder) -> Result<(bool, bool)> {
        let rules = [
            ("gated_delta", (true, true)),
            ("gated", (true, false)),
            ("delta", (false, true)),
            ("linear", (false, false)),
        ];
        node.choice("update_rule", &rules)
    }

    pub fn map(&self, f: impl Fn(&Array) -> Result<Array>) -> Result<Self> {
        Ok(Self {
            queries: f(&self.queries)?,
            keys: f(&self.keys)?,
            values: f(&self.values)?,
            decays: self.decays.as_ref().map(&f).transpose()?,
            rates: self.rates.as_ref().map(&f).transpose()?,
            scale: self.scale,
        })
    }

    pub fn slice(&self, span: Span) -> Result<Self> {
        self.map(|x| x.slice_axis(3, span))
    }

    /// The outputs, laid out like the queries, and the last state: `[batch, heads, key size, value size]`.
    pub fn run(&self, state: &Array) -> Result<(Array, Array)> {
        let length = self.queries.dim(3)?;
        if self.queries.size() == 0 || self.values.size() == 0 {
            let dims = self.queries.shape_with(4, self.values.dim(4)?);
            return Ok((Array::full(&dims, DType::F32, 0)?, state.clone()));
        }
        if length == 1 {
            return self.step(state);
        }
        let is_by_key = self.decays.as_ref().is_some_and(|decays| decays.shape()[4] > 1);
        let chunk = if is_by_key { CHUNK_FOR_DECAY_BY_KEY } else { CHUNK }.min(length);
        let mut state = state.clone();
        let mut outputs = Vec::new();
        for start in (0..length).step_by((chunk * CHUNKS_AT_ONCE) as usize) {
            let count = (length - start).min(chunk * CHUNKS_AT_ONCE);
            let part = self.slice(Span::new(start, count))?;
            let gates = [part.decays.as_ref(), part.rates.as_ref()];
            let operands = [&part.keys, &part.values, &state];
            state = match part.queries.attend_linearly(operands, gates, self.scale)? {
                Some((output, next)) => {
                    outputs.push(output);
                    next
                }
                None => {
                    let chunks = part.map(|x| into_chunks(x, chunk))?;
                    chunks.run_chunks(state.unsqueeze(2)?, &mut outputs)?.reshape(state.shape())?
                }
            };
        }
        let outputs = Array::concat(&outputs.iter().collect_vec(), 3)?.slice_axis(3, Span::new(0, length))?;
        Ok((outputs, state))
    }

    /// One token. The only kernel that takes `state` itself is the update, so MLX may write in place.
    fn step(&self, state: &Array) -> Result<(Array, Array)> {
        let token = self.map(|x| x.reshape(&[&x.shape()[..3], &x.shape()[4..]].concat()))?;
        let Self { queries, keys, values, .. } = &token;
        let mut decays = token.decays.clone();
        let mut updates = values.clone();
        if let Some(rates) = &token.rates {
            let view = state.second_view()?;
            let readable = view.as_ref().unwrap_or(state);
            updates = match &decays {
                Some(decays) if decays.dim(3)? == 1 => {
                    let recalled = keys.matmul(readable)?;
                    formula!(|values, recalled, decays, rates| values
                        .sub(recalled.mul(decays.exp()?)?)?
                        .mul(rates))?
                }
                decays => {
                    let faded = |decays: &Array| formula!(|keys, decays| keys.mul(decays.exp()?));
                    let recalled = decays.as_ref().map_or(Ok(keys.clone()), faded)?.matmul(readable)?;
                    formula!(|values, recalled, rates| values.sub(recalled)?.mul(rates))?
                }
            };
            if view.is_some() {
                // Where the update is not one kernel, its first could overwrite the state too soon.
                decays = decays.map(|decays| decays.after(&updates)).transpose()?;
            }
        }
        let keys = keys.matrix_transpose()?;
        let state = match decays.as_ref().map(Array::matrix_transpose).transpose()? {
            Some(decays) => {
                formula!(|state, decays, keys, updates| state.mul(decays.exp()?)?.add(keys.mul(updates)?))?
            }
            None => formula!(|state, keys, updates| state.add(keys.mul(updates)?))?,
        };
        Ok((queries.matmul_scaled(&state, self.scale)?.unsqueeze(3)?, state))
    }

    /// For arrays of `[batch, heads, group, chunks, tokens, size]`. Adds each chunk's outputs to `outputs`.
    ///
    /// Within a chunk, each token's `u` is linear in the first state and the earlier ones. That triangular
    /// system is solved for all chunks at once, which leaves a few products for each.
    fn run_chunks(&self, mut state: Array, outputs: &mut Vec<Array>) -> Result<Array> {
        let Self { queries, keys, values, .. } = self;
        let size = keys.dim(4)?;
        let fading = self.decays.as_ref().map(Fading::new).transpose()?;
        let fading = fading.as_ref();
        let overlaps = |x: &Array| match fading {
            Some(fading) => fading.overlaps(x, keys),
            None => x.matmul(&keys.matrix_transpose()?),
        };
        let since_start = |x: &Array| x.affine(fading.map(|fading| &fading.since_start), None);

        let mut fresh = values.clone();
        let mut recalling = None;
        if let Some(rates) = &self.rates {
            let solver = unit_lower_inverse(&overlaps(keys)?.mul(rates)?)?.mul(rates.matrix_transpose()?)?;
            fresh = solver.matmul(values)?;
            recalling = Some(solver.matmul(&since_start(keys)?)?);
        }
        let weights = overlaps(queries)?.keep_where(&pattern(size, |row, column| column <= row)?, 0)?;
        let queries = since_start(queries)?;
        let until_end = fading.map(Fading::until_end).transpose()?;
        let keys = keys.affine(until_end.as_ref(), None)?.matrix_transpose()?;
        let whole =
            |fading: &Fading| fading.since_start.slice_axis(4, Span::new(size - 1, 1))?.matrix_transpose();
        let whole = fading.map(whole).transpose()?;

        for index in 0..values.dim(3)? {
            let ours = |x: &Array| {
                x.slice_axis(3, Span::new(index, 1))?.reshape(&[&x.shape()[..3], &x.shape()[4..]].concat())
            };
            let updates = match &recalling {
                Some(recalling) => ours(&fresh)?.sub(ours(recalling)?.matmul(&state)?)?,
                None => ours(&fresh)?,
            };
            let earlier = &ours(&queries)?.matmul(&state)?;
            let within = ours(&weights)?.matmul(&updates)?;
            let scale = self.scale;
            outputs.push(formula!(|earlier, within, scale| earlier.add(within)?.mul(scale))?);
            let added = &ours(&keys)?.matmul(&updates)?;
            state = match whole.as_ref().map(ours).transpose()? {
                Some(kept) => formula!(|added, state, kept| state.mul(kept)?.add(added))?,
                None => state.add(added)?,
            };
        }
        Ok(state)
    }
}

/// Tokens of zeros fill the last chunk. They leave the state as it is.
fn into_chunks(x: &Array, size: i64) -> Result<Array> {
    let [batch, heads, group, length, width] = x.dims()?;
    let missing = (-length).rem_euclid(size);
    let padded = x.pad(&[(0, 0), (0, 0), (0, 0), (0, missing), (0, 0)], 0)?;
    padded.reshape(&[batch, heads, group, (length + missing) / size, size, width])
}

/// A square matrix of booleans.
fn pattern(size: i64, holds: impl Fn(i64, i64) -> bool) -> Result<Array> {
    let entries = (0..size).cartesian_product(0..size).map(|(row, column)| holds(row, column));
    Array::from_tensor(&Tensor::new(DType::Bool, &[size, size], entries)?)
}

/// The inverses of matrices that have ones on the diagonal, and the elements of `lower` below it.
///
/// Each round joins the inverses of neighbouring diagonal blocks. Summing the powers of `lower` takes
/// as many products, but cancels catastrophically when keys repeat.
fn unit_lower_inverse(lower: &Array) -> Result<Array> {
    let size = lower.dim(-1)?;
    let between_blocks = |block: i64| {
        let joins = |row: i64, column: i64| column / block % 2 == 0 && row / block == column / block + 1;
        lower.keep_where(&pattern(size, joins)?, 0)
    };
    let mut inverse =
        pattern(size, |row, column| row == column)?.cast(DType::F32)?.sub(between_blocks(1)?)?;
    let mut block = 2;
    while block < size {
        inverse = inverse.sub(inverse.matmul(&between_blocks(block)?)?.matmul(&inverse)?)?;
        block *= 2;
    }
    Ok(inverse)
}

/// How much of the state is left after parts of a chunk.
struct Fading {
    /// From before the chunk to each token: `[.., tokens, size]`.
    since_start: Array,
    /// To each token from each earlier one: `[.., tokens, tokens, size]`.
    between: Array,
}

impl Fading {
    fn new(decays: &Array) -> Result<Self> {
        let sum = |x: &Array| x.accumulate(Reduction::Sum, 4, false, false)?.exp();
        // Each span is summed by itself. Differences of running sums would lose small decays after a large one.
        let is_later = pattern(decays.dim(4)?, |row, column| column < row)?.unsqueeze(2)?;
        Ok(Self { since_start: sum(decays)?, between: sum(&decays.unsqueeze(5)?.keep_where(&is_later, 0)?)? })
    }

    /// From each token to the chunk's last.
    fn until_end(&self) -> Result<Array> {
        self.between.slice_axis(4, Span::new(self.between.dim(4)? - 1, 1))?.reshape(self.since_start.shape())
    }

    /// The product of each row of `x` with what is left by then of each earlier key.
    fn overlaps(&self, x: &Array, keys: &Array) -> Result<Array> {
        if self.between.dim(-1)? == 1 {
            return x.matmul(&keys.matrix_transpose()?)?.mul(self.between.flatten_from(5)?);
        }
        self.between.mul(keys.unsqueeze(4)?)?.matmul(&x.unsqueeze(-1)?)?.flatten_from(5)
    }
}
