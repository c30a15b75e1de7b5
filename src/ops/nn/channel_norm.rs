//! Normalization of images and signals by channel. The input's memory order is kept.

use super::activation::swish;
use super::window::{channels_first, channels_last, spatial_axes};
use crate::mlx::{Moments, Window, formula};
use crate::ops::common::{REWRITTEN, positive};
use crate::ops::prelude::*;
use crate::ops::tensor::reshape::copy_zeros;

pub const OPERATORS: &[Operator] = &[
    op("BatchNormalization", 7.., batch_normalization),
    op("InstanceNormalization", 6.., |node| {
        let x = node.tensor(0, FLOAT)?;
        let norm = Norm::new(node)?;
        node.computes(move |frame| norm.in_groups(frame, &frame[x], frame[x].dim(1)?.max(1)))
    }),
    op("GroupNormalization", 18.., |node| {
        let x = node.tensor(0, FLOAT)?;
        let groups = node.attr("num_groups")?;
        let norm = Norm { per_group: node.version() < 21, ..Norm::new(node)? };
        // Statistics are always computed in at least float32.
        node.ignore_attr("stash_type");
        node.computes(move |frame| norm.in_groups(frame, &frame[x], groups))
    }),
    op("GroupNorm", 1.., group_norm).domain("com.microsoft"),
    op("SkipGroupNorm", 1.., group_norm).domain("com.microsoft"),
    op("GroupedNorm", 1.., grouped_norm).domain(REWRITTEN),
    op("LRN", 1.., local_response),
];

/// One value for each channel, shaped to broadcast against `x`.
fn per_channel(values: &Array, x: &Array) -> Result<Array> {
    let channels = x.shape().get(1).copied().unwrap_or(1);
    ensure!(values.shape() == [channels], "{values} is not one value for each channel of {x}");
    values.reshape(&[&[channels], &*vec![1; x.rank().saturating_sub(2)]].concat())
}

/// Repeats each group's value, along the last axis, for each of its channels.
fn to_channels(values: &Array, channels: i64) -> Result<Array> {
    let dims = [values.shape(), &[channels / values.dim(-1)?]].concat();
    values.unsqueeze(-1)?.broadcast_to(&dims)?.flatten_from(-2)
}

/// Replaces each channel's moments with those of its group.
fn pooled(by_channel: Moments, groups: i64) -> Result<Moments> {
    let dims = by_channel.mean.shape();
    let channels = dims[1];
    if groups == channels || channels == 0 {
        return Ok(by_channel);
    }
    let grouped = |x: &Array| x.reshape(&[dims[0], groups, channels / groups]);
    let spread = |x: &Array| to_channels(&x.reshape(&[dims[0], groups])?, channels)?.reshape(dims);
    let between = grouped(&by_channel.mean)?.moments(&[2])?;
    let within = grouped(&by_channel.variance)?.reduce(Reduction::Mean, &[2], true)?;
    Ok(Moments { mean: spread(&between.mean)?, variance: spread(&between.variance.add(within)?)? })
}

struct Norm {
    gain: Operand<Array>,
    bias: Operand<Array>,
    epsilon: f32,
    /// Whether the gain and the bias have a value for each group, not for each channel.
    per_group: bool,
}

impl Norm {
    fn new(node: &mut Binder) -> Result<Self> {
        let gain = node.tensor(1, FLOAT)?;
        let bias = node.tensor(2, FLOAT)?;
        Ok(Self { gain, bias, epsilon: node.attr_or("epsilon", 1e-5)?, per_group: false })
    }

    fn apply(
        &self,
        x: &Array,
        Moments { mean, variance }: &Moments,
        gain: &Array,
        bias: &Array,
    ) -> Result<Array> {
        let gain = per_channel(gain, x)?;
        let bias = per_channel(bias, x)?;
        let epsilon = self.epsilon;
        formula!(|x, mean, variance, epsilon, gain, bias| {
            x.sub(mean)?.mul(variance.add(epsilon)?.rsqrt()?.mul(gain)?)?.add(bias)
        })
    }

    fn in_groups(&self, frame: &Frame, x: &Array, groups: i64) -> Result<Array> {
        let spatial = spatial_axes(x)?;
        let channels = x.dim(1)?;
        ensure!(
            groups > 0 && channels % groups == 0,
            "{channels} channels do not split into {groups} groups"
        );
        let statistics = pooled(x.moments(&spatial)?, groups)?;
        let [gain, bias] = [self.gain, self.bias].map(|values| match &frame[values] {
            values if self.per_group && values.shape() == [groups] => to_channels(values, channels),
            values => Ok(values.clone()),
        });
        self.apply(x, &statistics, &gain?, &bias?)
    }
}

fn batch_normalization(node: &mut Binder) -> Bound {
    let x = node.tensor(0, FLOAT)?;
    let spatial = node.attr_or("spatial", true)?;
    let has_statistics = node.version() < 14 && node.output_count() > 1;
    if node.attr_or("training_mode", has_statistics)? {
        ensure!(spatial, "training needs spatial = 1");
        return batch_training(node, x);
    }
    node.ignore_attr("momentum");
    let epsilon: f32 = node.attr_or("epsilon", 1e-5)?;
    let parts: Vec<_> = (1..5).map(|index| node.tensor(index, FLOAT)).try_collect()?;
    let line = node.prepared_from(&parts, format!("scale and shift {epsilon}"), move |parts| {
        ensure!(
            parts.iter().map(Array::shape).all_equal(),
            "the scale, bias, mean and variance differ in shape"
        );
        let scale = parts[0].widen()?.div(parts[3].widen()?.add(epsilon)?.sqrt()?)?;
        let shift = parts[1].sub(parts[2].mul(&scale)?)?;
        Array::concat(&[&scale.unsqueeze(0)?, &shift.unsqueeze(0)?], 0)
    });
    node.computes(move |frame| {
        let x = &frame[x];
        let line = &frame[line];
        let dims = &line.shape()[1..];
        ensure!(
            x.rank() > 0 && (spatial || dims == &x.shape()[1..]),
            "statistics of {dims:?} do not fit {x}"
        );
        let [scale, shift] = [0, 1].map(|row| {
            let values = line.slice_axis(0, Span::new(row, 1))?.reshape(dims)?;
            if spatial { per_channel(&values, x) } else { Ok(values) }
        });
        let scale = scale?;
        let shift = shift?;
        formula!(|x, scale, shift| x.mul(scale)?.add(shift))
    })
}

fn batch_training(node: &mut Binder, x: Operand<Array>) -> Bound {
    let norm = Norm::new(node)?;
    let momentum: f32 = node.attr_or("momentum", 0.9)?;
    let running = [node.tensor(3, FLOAT)?, node.tensor(4, FLOAT)?];
    node.output_count();
    node.computes(move |frame| {
        let x = &frame[x];
        let axes: Shape = (0..x.rank() as i64).filter(|&axis| axis != 1).collect();
        let statistics = x.moments(&axes)?;
        let mut results = vec![norm.apply(x, &statistics, &frame[norm.gain], &frame[norm.bias])?];
        let mean = statistics.mean.reshape(&[-1])?;
        let variance = statistics.variance.reshape(&[-1])?;
        for (old, new) in running.into_iter().zip([&mean, &variance]) {
            per_channel(&frame[old], x)?;
            results.push(frame[old].widen()?.mul(momentum)?.add(new.mul(1.0 - f64::from(momentum))?)?);
        }
        // Before opset 14 there are two more. The CPU provider's last is no variance, despite its name.
        results.extend([mean, variance.add(norm.epsilon)?.rsqrt()?]);
        Ok(results)
    })
}

fn group_norm(node: &mut Binder) -> Bound {
    let x = node.tensor(0, FLOAT)?;
    let norm = Norm::new(node)?;
    let groups = node.attr("groups")?;
    let skip = node.optional_tensor(3, FLOAT)?;
    let skip_bias = node.optional_tensor(4, FLOAT)?;
    let is_last = node.attr_or("channels_last", true)?;
    let activation = node.attr::<i64>("activation")?;
    ensure!(matches!(activation, 0 | 1), "activation = {activation} is not supported");
    node.wants_output(1);
    node.computes(move |frame| {
        let channel_axis = if is_last { -1 } else { 1 };
        let mut sum = frame[x].move_axis(channel_axis, 1)?;
        if let Some(skip) = frame.get(skip) {
            let mut dims = Shape::from_slice(skip.move_axis(channel_axis, 1)?.shape());
            dims.resize(sum.rank().max(dims.len()), 1);
            ensure!(
                *shape::broadcast(&dims, sum.shape())? == *sum.shape(),
                "the skip {skip} does not fit the input"
            );
            sum = sum.add(skip.move_axis(channel_axis, 1)?.reshape(&dims)?)?;
        }
        if let Some(bias) = frame.get(skip_bias) {
            sum = sum.add(per_channel(bias, &sum)?)?;
        }
        let y = norm.in_groups(frame, &sum, groups)?;
        let y = if activation == 1 { swish(&y, 1.0)? } else { y };
        Ok(vec![y.move_axis(1, channel_axis)?, sum.move_axis(1, channel_axis)?])
    })
}

/// Reshapes to `[batch, groups, rest]`, normalizes each instance, and reshapes to a target.
fn grouped_norm(node: &mut Binder) -> Bound {
    let x = node.tensor(0, FLOAT)?;
    let norm = Norm { per_group: true, ..Norm::new(node)? };
    let target = node.ints(3)?;
    let groups = positive(node, "groups")?;
    node.computes(move |frame| {
        let x = &frame[x];
        let grouped = shape::reshaped(x.shape(), &[x.dim(0)?, groups, -1])?;
        let splits_channels = x.rank() > 2 && x.dim(1)? % groups == 0;
        let y =
            norm.in_groups(frame, &if splits_channels { x.clone() } else { x.reshape(&grouped)? }, groups)?;
        y.reshape(&copy_zeros(&frame[target], &grouped)?)
    })
}

fn local_response(node: &mut Binder) -> Bound {
    let x = node.tensor(0, FLOAT)?;
    let size: i64 = node.attr("size")?;
    let alpha: f32 = node.attr_or("alpha", 1e-4)?;
    let beta: f32 = node.attr_or("beta", 0.75)?;
    let bias: f32 = node.attr_or("bias", 1.0)?;
    ensure!(size > 0, "size = {size} is not positive");
    node.computes(move |frame| {
        let x = channels_last(&frame[x].widen()?)?;
        if x.size() == 0 {
            return channels_first(&x);
        }
        let channels = x.dim(-1)?;
        let before = ((size - 1) / 2).min(channels);
        let after = (size / 2).min(channels);
        let window = Window { size: before + after + 1, stride: 1, dilation: 1, before, after };
        let squares = x.square()?.reshape(&[-1, channels, 1])?.windows(&[window], 0)?;
        let sums = squares.reduce(Reduction::Sum, &[2], false)?.reshape(x.shape())?;
        let x = &x;
        let alpha = alpha / size as f32;
        channels_first(&formula!(|x, sums, alpha, bias, beta| x.div(sums.mul(alpha)?.add(bias)?.pow(beta)?))?)
    })
}
