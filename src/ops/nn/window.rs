//! The attributes that convolutions and pools share.

use crate::mlx::Window;
use crate::ops::prelude::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum AutoPad {
    Explicit,
    Valid,
    SameUpper,
    SameLower,
}

#[derive(Clone, Debug)]
pub struct Geometry {
    pub kernel: Option<Vec<i64>>,
    pub auto_pad: AutoPad,
    strides: Vec<i64>,
    dilations: Vec<i64>,
    pads: Vec<i64>,
}

/// An attribute with values for each axis, empty if absent, that are safe to multiply in pairs.
pub fn sizes(node: &mut Binder, name: &str, least: i64) -> Result<Vec<i64>> {
    let values: Vec<i64> = node.attr_or(name, Vec::new())?;
    ensure!(
        values.iter().all(|value| (least..=i32::MAX.into()).contains(value)),
        "{name} = {values:?} is out of range"
    );
    Ok(values)
}

impl Geometry {
    pub fn new(node: &mut Binder) -> Result<Self> {
        use AutoPad::*;
        let choices = [
            ("NOTSET", Explicit),
            ("", Explicit),
            ("VALID", Valid),
            ("SAME_UPPER", SameUpper),
            ("SAME_LOWER", SameLower),
        ];
        let mut list = |name, least| sizes(node, name, least);
        Ok(Self {
            kernel: Some(list("kernel_shape", 1)?).filter(|kernel| !kernel.is_empty()),
            strides: list("strides", 1)?,
            dilations: list("dilations", 1)?,
            pads: list("pads", 0)?,
            auto_pad: node.choice("auto_pad", &choices)?,
        })
    }

    /// The windows with the padding that `pads` gives, whatever `auto_pad` says.
    pub fn as_given(&self, kernel: &[i64]) -> Result<Vec<Window>> {
        let rank = kernel.len();
        ensure!(
            self.kernel.as_ref().is_none_or(|given| given == kernel),
            "kernel_shape is not the weights' {kernel:?}"
        );
        ensure!(kernel.iter().all(|size| (1..=i32::MAX.into()).contains(size)), "{kernel:?} is not a kernel");
        let fits = |list: &[i64], count| list.is_empty() || list.len() == count;
        let consistent =
            fits(&self.strides, rank) && fits(&self.dilations, rank) && fits(&self.pads, 2 * rank);
        ensure!(consistent, "strides, dilations and pads do not all have {rank} axes");
        let window = |(axis, &size): (usize, &i64)| Window {
            size,
            stride: self.strides.get(axis).copied().unwrap_or(1),
            dilation: self.dilations.get(axis).copied().unwrap_or(1),
            before: self.pads.get(axis).copied().unwrap_or(0),
            after: self.pads.get(rank + axis).copied().unwrap_or(0),
        };
        Ok(kernel.iter().enumerate().map(window).collect())
    }

    /// The windows over a channels-first input.
    pub fn windows(&self, input: &Array, kernel: &[i64]) -> Result<Vec<Window>> {
        self.padded_by(input, kernel, Window::extent)
    }

    /// [`Self::windows`], where `auto_pad` takes each to be `width` wide.
    pub fn padded_by(&self, input: &Array, kernel: &[i64], width: fn(&Window) -> i64) -> Result<Vec<Window>> {
        ensure!(input.rank() == kernel.len() + 2, "a kernel of {kernel:?} does not fit {input}");
        let mut windows = self.as_given(kernel)?;
        for (window, &dim) in windows.iter_mut().zip(&input.shape()[2..]) {
            let total = ((dim - 1).div_euclid(window.stride) * window.stride + width(window) - dim).max(0);
            (window.before, window.after) = match self.auto_pad {
                AutoPad::Explicit => continue,
                AutoPad::Valid => (0, 0),
                AutoPad::SameUpper => (total / 2, total - total / 2),
                AutoPad::SameLower => (total - total / 2, total / 2),
            };
        }
        Ok(windows)
    }
}

/// The axes after the batch and the channels.
pub fn spatial_axes(x: &Array) -> Result<Shape> {
    ensure!(x.rank() >= 2, "{x} has no channels");
    Ok((2..x.rank() as i64).collect())
}

/// MLX's layout. Between two layers this and [`channels_first`] cancel, and nothing is copied.
pub fn channels_last(x: &Array) -> Result<Array> {
    x.move_axis(1, -1)
}

pub fn channels_first(x: &Array) -> Result<Array> {
    x.move_axis(-1, 1)
}
