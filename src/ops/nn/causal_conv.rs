//! The short convolution over time that hybrid decoders carry a state for.

use super::activation::swish;
use super::conv::{biased, weights_last};
use super::state_window::StateWindow;
use super::window::{channels_first, channels_last};
use crate::mlx::Window;
use crate::ops::common::MICROSOFT;
use crate::ops::prelude::*;

pub const OPERATORS: &[Operator] = &[
    op("CausalConvWithState", 27.., causal_conv),
    op("CausalConvWithState", 1.., causal_conv).domain(MICROSOFT).limits("`ndim` must be 1"),
];

/// An attribute that counts something, and is zero by default.
fn count(node: &mut Binder, name: &str) -> Result<i64> {
    let count = node.attr_or(name, 0)?;
    ensure!((0..=i32::MAX.into()).contains(&count), "{name} = {count} is out of range");
    Ok(count)
}

/// `[batch, length, channels]`, from either layout. Last channels may span several axes.
fn by_token(x: &Array, channels_are_last: bool) -> Result<Array> {
    ensure!(x.rank() == 3 || channels_are_last && x.rank() > 3, "{x} is not a batch of sequences");
    if channels_are_last { x.flatten_from(2) } else { channels_last(x) }
}

fn causal_conv(node: &mut Binder) -> Bound {
    let x = node.tensor(0, FLOAT)?;
    let weights = weights_last(node)?;
    let bias = node.optional_tensor(2, FLOAT)?;
    let past = node.optional_tensor(3, FLOAT)?;
    let gated = node.choice("activation", &[("none", false), ("silu", true), ("swish", true)])?;
    let dilation: i64 = node.attr_or("dilation", 1)?;
    ensure!(dilation > 0, "dilation = {dilation} is not positive");
    ensure!(node.attr_or("ndim", 1i64)? == 1, "only one spatial axis is supported");
    let is_last = node.attr_or("channels_last", false)?;
    let state_is_last = match node.attr_or("state_channels_last", -1i64)? {
        -1 => is_last,
        flag @ (0 | 1) => flag == 1,
        other => bail!("state_channels_last = {other} is out of range"),
    };
    let state_window = StateWindow::bind(node)?;
    let state_length = count(node, "state_length")?;
    let first_channel = count(node, "input_channel_offset")?;
    let channel_count = count(node, "input_channels")?;
    let captured = count(node, "state_update_capacity")?;
    let captures = node.wants_output(2);

    node.computes(move |frame| {
        let given = &frame[x];
        let weights = &frame[weights];
        let all_channels = by_token(given, is_last)?;
        let [batch, length, width] = all_channels.dims()?;
        let channels = if channel_count == 0 { width } else { channel_count };
        ensure!(
            first_channel + channels <= width,
            "{given} has no {channels} channels from {first_channel} on"
        );
        let x = all_channels.slice_axis(2, Span::new(first_channel, channels))?;
        let [outputs, size, inputs] = weights.dims()?;
        ensure!(outputs == channels && inputs == 1 && size > 0, "the weights are not one kernel per channel");
        let reach = (size - 1).saturating_mul(dilation);
        let held = if state_length == 0 { reach } else { state_length };
        ensure!(
            held >= reach,
            "state_length = {held} does not cover the {reach} positions that the kernel reads"
        );

        let channel_axes = if is_last && channels == width { &given.shape()[2..] } else { &[channels] };
        let laid_out = |rows: &Array, channels_are_last: bool| match channels_are_last {
            true => rows.reshape(&[&rows.shape()[..2], channel_axes].concat()),
            false => channels_first(rows),
        };
        let dims =
            if state_is_last { [&[batch, held], channel_axes].concat() } else { vec![batch, channels, held] };
        let past = state_window.latest(frame.get(past), &dims, x.dtype())?;
        let all = Array::concat(&[&by_token(&past, state_is_last)?, &x], 1)?;
        let read = all.slice_axis(1, Span::new(held - reach, reach + length))?;
        let window = Window { size, stride: 1, dilation: dilation.min(reach.max(1)), before: 0, after: 0 };
        let y = if x.size() == 0 { x.clone() } else { read.conv(weights, &[window], channels)? };
        let y = channels_last(&biased(&y, frame.get(bias))?)?;
        let y = if gated { swish(&y, 1.0)? } else { y };

        let state_after = |end| laid_out(&all.slice_axis(1, Span::new(end, held))?, state_is_last);
        let states: Vec<_> = state_window.ends(length).map(state_after).try_collect()?;
        let mut results = vec![laid_out(&y, is_last)?, state_window.stacked(&states)?];
        if captures {
            let rows = x.slice_axis(1, Span::new(0, length.min(captured)))?;
            results.push(rows.pad(&[(0, 0), (0, captured - rows.dim(1)?), (0, 0)], 0)?);
        }
        Ok(results)
    })
}
