//! Rotary position embedding as exports spell it out.

use crate::mlx::formula;
use crate::ops::common::UP_TO_FLOAT32;
use crate::ops::prelude::*;

/// float32 holds every position up to this exactly.
const LAST_EXACT_POSITION: i64 = 1 << 24;

/// The last axis as two halves, which lets one kernel write both.
fn halves(whole: &Array) -> Result<Array> {
    whole.reshape(&[&whole.shape()[..whole.rank() - 1], &[2, whole.dim(-1)? / 2]].concat())
}

fn is_first_half() -> Result<Array> {
    Array::from_tensor(&Tensor::new(DType::Bool, &[2, 1], [true, false])?)
}

/// `x * cosines + concat(-upper, lower) * sines`.
pub fn rotate_half(node: &mut Binder) -> Bound {
    let operands = node.tensors(FLOAT)?;
    let axis = node.attr("axis")?;
    node.computes(move |frame| {
        let [x, upper, lower, cosines, sines] = std::array::from_fn(|index| &frame[operands[index]]);
        let half = upper.dim(axis)?;
        if upper.axis(axis)? + 1 < upper.rank()
            || upper.shape() != lower.shape()
            || [x, cosines, sines].iter().any(|whole| whole.shape().last() != Some(&(2 * half)))
        {
            return x.mul(cosines)?.add(Array::concat(&[&upper.neg()?, lower], axis)?.mul(sines)?);
        }
        let x = &halves(x)?;
        let cosines = halves(cosines)?;
        let sines = halves(sines)?;
        let upper = upper.unsqueeze(-2)?;
        let lower = lower.unsqueeze(-2)?;
        let is_first = is_first_half()?;
        let y = formula!(|x, upper, lower, cosines, sines, is_first| {
            x.mul(cosines)?.add(upper.neg()?.keep_where(is_first, lower)?.mul(sines)?)
        });
        y?.flatten_from(-2)
    })
}

/// Each sequence's first position, if the host can see that the others count up from it.
fn first_positions(positions: &Array, x: &Array) -> Result<Option<Array>> {
    let [entries, length] = positions.dims()?;
    let fits = x.rank() == 4 && x.size() > 0 && [1, x.dim(0)?].contains(&entries) && x.dim(2)? == length;
    if !fits || !positions.is_on_host() {
        return Ok(None);
    }
    let known = positions.read_back()?.ints();
    let mut firsts = Vec::new();
    for sequence in known.chunks(length as usize) {
        let first = sequence[0];
        let is_exact = (0..=LAST_EXACT_POSITION - length).contains(&first);
        if !is_exact || !sequence.iter().copied().eq(first..first + length) {
            return Ok(None);
        }
        firsts.push(first);
    }
    Array::offsets(&firsts).map(Some)
}

/// Turns each pair of the two halves of `x` by its position, `[batch, length]`, times a constant frequency.
pub fn rope(node: &mut Binder) -> Bound {
    let x = node.tensor(0, UP_TO_FLOAT32)?;
    let positions = node.tensor(1, INDEX)?;
    let given = node.constant(2).context("the frequencies are not constant")?.load()?;
    ensure!(given.floats().iter().all(|&frequency| frequency > 1e-30), "a frequency has no period");
    let frequencies = node.tensor(2, |dtype| dtype == DType::F32)?;
    let frequencies = node.prepared(frequencies, "flat", |x| x.reshape(&[-1]));
    let periods = node.tensor(2, FLOAT)?;
    let periods = node.prepared(periods, "periods", |x| Array::scalar(DType::F32, 1)?.div(x.reshape(&[-1])?));
    node.computes(move |frame| {
        let x = &frame[x];
        let positions = &frame[positions];
        let frequencies = &frame[frequencies];
        let pairs = frequencies.dim(0)?;
        ensure!(x.rank() == 4 && x.dim(-1)? == 2 * pairs, "{pairs} frequencies cannot rotate {x}");
        if let Some(firsts) = first_positions(positions, x)? {
            return x.rope(&frame[periods], false, &firsts);
        }
        let [entries, length] = positions.dims()?;
        let positions = positions.reshape(&[entries, 1, length, 1, 1])?;
        let x = &halves(x)?;
        let lower = x.slice_axis(-2, Span::new(0, 1))?;
        let upper = x.slice_axis(-2, Span::new(1, 1))?;
        let is_first = is_first_half()?;
        let y = formula!(|x, upper, lower, positions, frequencies, is_first| {
            let angles = positions.cast(DType::F32)?.mul(frequencies)?;
            x.mul(angles.cos()?)?.add(upper.neg()?.keep_where(is_first, lower)?.mul(angles.sin()?)?)
        });
        y?.flatten_from(-2)
    })
}
