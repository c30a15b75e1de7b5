//! Constant 8-bit weights on a device that multiplies integers: the CPU, with kernels of our own.

use super::int8_weights::{BYTE, Layout, WeightInputs};
use crate::mlx::{Int8Panels, Offset, Window};
use crate::ops::nn::window::channels_last;
use crate::ops::prelude::*;

#[derive(Clone)]
pub struct PackedInt8 {
    panels: Operand<Array>,
    zeros: Option<Operand<Array>>,
    /// `[outputs, window..., channels / groups]`.
    dims: Shape,
    groups: i64,
}

impl PackedInt8 {
    /// Whether [`Self::bind`] takes them. Windows on single channels are quicker as floats, and as exact.
    pub fn takes(node: &Binder, inputs: WeightInputs, groups: i64) -> bool {
        let Some([_, outputs]) = inputs.dims(node) else { return false };
        let is_depthwise =
            groups > 1 && node.constant(inputs.values).is_some_and(|values| values.shape[1] == 1);
        node.device().packs_weights() && groups > 0 && outputs % groups == 0 && !is_depthwise
    }

    /// It leaves any scale to the caller.
    pub fn bind(node: &mut Binder, inputs: WeightInputs, groups: i64) -> Result<Self> {
        ensure!(Self::takes(node, inputs, groups), "the device has no integer kernel for these weights");
        let values = node.constant(inputs.values).context("the weights are not constant")?;
        let mut dims = values.shape.clone();
        let layout = inputs.layout;
        match layout {
            Layout::Columns => dims.reverse(),
            Layout::Rows => {}
            Layout::Kernels => dims[1..].rotate_left(1),
        }
        let codes = node.tensor(inputs.values, BYTE)?;
        let panels = node.prepared(codes, format!("{layout:?} in panels for {groups} groups"), move |x| {
            let outputs_first = match layout {
                Layout::Columns => x.matrix_transpose()?,
                Layout::Rows => x.clone(),
                Layout::Kernels => channels_last(x)?,
            };
            Int8Panels::pack(&outputs_first, groups)
        });

        let middle = if values.dtype == DType::U8 { 128 } else { 0 };
        let given = node.constant(inputs.zero).map(|zeros| zeros.load()).transpose()?;
        let zeros =
            given.map_or(vec![0], |zeros| zeros.ints()).into_iter().map(|zero| zero - middle).collect_vec();
        node.ignore_input(inputs.zero);
        let has_zeros = zeros.iter().any(|&zero| zero != 0);
        let zeros = has_zeros.then(|| node.literal(Tensor::vector(DType::I32, zeros))).transpose()?;
        Ok(Self { panels, zeros, dims, groups })
    }

    fn get<'a>(&'a self, frame: &'a Frame) -> Int8Panels<'a> {
        Int8Panels {
            panels: &frame[self.panels],
            zeros: frame.get(self.zeros),
            dims: &self.dims,
            groups: self.groups,
        }
    }

    pub fn kernel(&self) -> &[i64] {
        &self.dims[1..self.dims.len() - 1]
    }

    /// `x @ weights`, in int32.
    pub fn multiply(&self, frame: &Frame, x: &Offset) -> Result<Array> {
        self.get(frame).multiply(x)
    }

    /// The convolution of a channels-last array, in int32.
    pub fn convolve(&self, frame: &Frame, x: &Offset, windows: &[Window]) -> Result<Array> {
        self.get(frame).convolve(x, windows)
    }
}
