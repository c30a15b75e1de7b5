//! The float weights of a product or a convolution. On the CPU, constant ones are packed once, at load.

use crate::ops::prelude::*;

/// A narrower matrix would leave most of a panel empty.
const LEAST_OUTPUTS: i64 = 16;

pub struct Weights {
    operand: Operand<Array>,
    /// If the operand is panels, the shape of the weights, with their outputs first, and their groups.
    packed: Option<(Shape, i64)>,
    is_transposed: bool,
}

/// The shape of an input that can be packed, and that no other kind of node needs as it is.
pub fn packable(node: &Binder, index: usize) -> Option<Shape> {
    let weights = node.constant(index)?;
    let suits = node.device().packs_weights()
        && matches!(weights.dtype, DType::F32 | DType::F16)
        && weights.size() > 0
        && node.is_read_only_like_this(index);
    suits.then(|| weights.shape.clone())
}

impl Weights {
    pub fn unpacked(operand: Operand<Array>) -> Self {
        Self { operand, packed: None, is_transposed: false }
    }

    /// The right operand of a product, which has a row for each output if `by_rows`, and else a column.
    pub fn matrix(node: &mut Binder, index: usize, types: Types, by_rows: bool) -> Result<Self> {
        let operand = node.tensor(index, types)?;
        let Some(&[rows, columns]) = packable(node, index).as_deref() else {
            return Ok(Self::unpacked(operand));
        };
        let dims = if by_rows { [rows, columns] } else { [columns, rows] };
        if dims[0] < LEAST_OUTPUTS || dims[1] == 1 {
            return Ok(Self::unpacked(operand));
        }
        let key = if by_rows { "by rows" } else { "by columns" };
        let outputs_first = move |x: &Array| if by_rows { Ok(x.clone()) } else { x.matrix_transpose() };
        let weights = Self::arranged(node, operand, key, Some(Shape::from_slice(&dims)), 1, outputs_first);
        Ok(Self { is_transposed: !by_rows, ..weights })
    }

    /// What `arrange` makes of `operand`, under its `key`: `[outputs, window..., channels / groups]`. They are
    /// packed if their `dims` are given.
    pub fn arranged(
        node: &mut Binder,
        operand: Operand<Array>,
        key: &str,
        dims: Option<Shape>,
        groups: i64,
        arrange: impl Fn(&Array) -> Result<Array> + 'static,
    ) -> Self {
        let Some(dims) = dims.filter(|dims| groups > 0 && dims[0] % groups == 0) else {
            return Self::unpacked(node.prepared(operand, key, arrange));
        };
        let key = format!("{key}, in panels for {groups} groups");
        let operand = node.prepared(operand, key, move |x| arrange(x)?.to_panels(groups));
        Self { operand, packed: Some((dims, groups)), is_transposed: false }
    }

    pub fn get(&self, frame: &Frame) -> Result<Array> {
        let operand = &frame[self.operand];
        let Some((dims, groups)) = &self.packed else { return Ok(operand.clone()) };
        let weights = operand.as_weights(dims, *groups)?;
        if self.is_transposed { weights.matrix_transpose() } else { Ok(weights) }
    }
}
