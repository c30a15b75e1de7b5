//! Products with, and lookups in, weights that are quantized in blocks.

use super::block_weights::{BlockWeights, Blocks, check_bits, check_block_size, pad_to_multiple};
use crate::mlx::{BlockFormat, Indices, fused};
use crate::ops::common::{MICROSOFT, REWRITTEN, UP_TO_FLOAT32, positive};
use crate::ops::prelude::*;

pub const OPERATORS: &[Operator] = &[
    op("MatMulNBits", 1.., matmul_n_bits)
        .domain(MICROSOFT)
        .limits("2, 4 or 8 bits; not prepacked; only Linux's CPU rounds activations, at `accuracy_level` 4"),
    op("GatherBlockQuantized", 1.., gather_block_quantized).domain(MICROSOFT).limits("Integer data only"),
    op("BlockMatMul", 1.., block_matmul).domain(REWRITTEN),
];

pub const BYTES: Types = |dtype| dtype == DType::U8;

/// The `accuracy_level` that lets activations be rounded to 8 bits.
const INT8_ACCURACY: i64 = 4;

/// With fewer weights, rounding the activations would cost accuracy and save no time worth having.
const LEAST_WEIGHTS_TO_ROUND: i64 = 1 << 16;

fn dequantize(codes: &Array, zero_points: &Array, scales: &Array) -> Result<Array> {
    fused([codes, zero_points, scales], |x| {
        x[0].cast(DType::F32)?.sub(x[1].cast(DType::F32)?)?.mul(&x[2])?.cast(x[2].dtype())
    })
}

/// `product` of `x`, which has `columns` columns, plus the bias. `product` gets no vector and nothing empty.
pub fn project(
    x: &Array,
    [rows, columns]: [i64; 2],
    bias: Option<&Array>,
    product: impl Fn(&Array) -> Result<Array>,
) -> Result<Array> {
    ensure!(x.dim(-1)? == columns, "cannot multiply {x} by weights for {columns} inputs");
    let mut dims = Shape::from_slice(x.shape());
    dims[x.rank() - 1] = rows;
    let y = match x.rank() {
        _ if x.size() == 0 || rows == 0 => Array::full(&dims, x.dtype(), 0)?,
        1 => product(&x.unsqueeze(0)?)?.reshape(&dims)?,
        _ => product(x)?.reshape(&dims)?,
    };
    let y = y.affine(None, bias)?;
    ensure!(*y.shape() == *dims, "the bias does not fit a product of {dims:?}");
    Ok(y)
}

/// Ends a binding with [`project`] of input 0. `bias` is an input's index.
pub fn linear(
    node: &mut Binder,
    dims: [i64; 2],
    bias: usize,
    product: impl Fn(&Frame, &Array) -> Result<Array> + 'static,
) -> Bound {
    let x = node.tensor(0, UP_TO_FLOAT32)?;
    let bias = node.optional_tensor(bias, UP_TO_FLOAT32)?;
    node.computes(move |frame| project(&frame[x], dims, frame.get(bias), |x| product(frame, x)))
}

fn matmul_n_bits(node: &mut Binder) -> Bound {
    let rows = positive(node, "N")?;
    let columns = positive(node, "K")?;
    let bits = check_bits(node.attr_or("bits", 4)?)?;
    let size = check_block_size(node.attr("block_size")?)?;
    ensure!(!node.attr_or("weight_prepacked", false)?, "prepacked weights are not supported");
    let may_round = node.attr_or("accuracy_level", 0i64)? == INT8_ACCURACY;
    if node.constant(1).is_some_and(|codes| codes.size() == 0) {
        // The model leaves this projection out.
        (1..=4).for_each(|index| node.ignore_input(index));
        return linear(node, [rows, columns], 5, move |_, x| {
            Array::full(&[x.size() as i64 / columns, rows], x.dtype(), 0)
        });
    }
    let blocks = (columns + size - 1) / size;
    let matrix = |node: &mut Binder, index, types, width: i64| {
        let given = node.tensor(index, types)?;
        // Weights given at run time may be left out too, and scales of zero stand for that.
        let shaped = move |x: &Array| {
            if x.size() == 0 { Array::full(&[rows, width], x.dtype(), 0) } else { x.reshape(&[rows, width]) }
        };
        anyhow::Ok(node.prepared(given, format!("as {rows} by {width}"), shaped))
    };
    let given_codes = if node.constant(1).is_none() { Some(node.shape(1)?) } else { None };
    let given_scales = if node.constant(2).is_none() { Some(node.shape(2)?) } else { None };
    let has_no_scales = node.constant(2).is_some_and(|scales| scales.size() == 0);
    let codes = matrix(node, 1, BYTES, blocks * size * bits / 8)?;
    let zero_points = match node.optional(3, |node, index| node.dtype(index))? {
        Some(DType::U8) => {
            let packed = matrix(node, 3, BYTES, (blocks * bits + 7) / 8)?;
            Some(node.prepared(packed, format!("{blocks} codes of {bits} bits"), move |x| {
                x.unpack_codes(bits, blocks)
            }))
        }
        Some(_) => Some(matrix(node, 3, UP_TO_FLOAT32, blocks)?),
        None => None,
    };
    let scales = matrix(node, 2, UP_TO_FLOAT32, blocks)?;
    let unless_omitted = move |frame: &Frame, x: &Array, product: &dyn Fn() -> Result<Array>| match frame
        .get(given_codes)
        .is_some_and(|dims| dims.contains(&0))
    {
        true => Array::full(&[x.size() as i64 / columns, rows], x.dtype(), 0),
        false if has_no_scales || frame.get(given_scales).is_some_and(|dims| dims.contains(&0)) => {
            bail!("the weights have no scales")
        }
        false => product(),
    };

    if node.has(4) {
        // Each column names its own block, so the weights are expanded for the length of the product.
        let block_of = node.tensor(4, INDEX)?;
        let block_of = node.prepared(block_of, format!("{columns} of {blocks} blocks"), move |x| {
            x.reshape(&[-1])?.slice_axis(0, Span::new(0, columns))?.within(0..=blocks - 1, "index in g_idx")
        });
        return linear(node, [rows, columns], 5, move |frame, x| {
            unless_omitted(frame, x, &|| {
                // They were checked when they were prepared, which for a constant is at load.
                let block_of = Indices::clamped(&frame[block_of], blocks)?;
                let by_column = |by_block: &Array| by_block.matrix_transpose()?.take_rows(&block_of);
                let zero_points = frame
                    .get(zero_points)
                    .map_or_else(|| Array::scalar(DType::U8, 1 << (bits - 1)), by_column)?;
                let codes = frame[codes].unpack_codes(bits, columns)?.matrix_transpose()?;
                x.matmul(&dequantize(&codes, &zero_points, &by_column(&frame[scales])?)?)
            })
        });
    }
    let is_constant =
        (1..=3).all(|index| !node.has(index) || node.constant(index).is_some()) && !has_no_scales;
    let is_worth_rounding = bits > 2 && rows.saturating_mul(columns) >= LEAST_WEIGHTS_TO_ROUND;
    if may_round && is_constant && is_worth_rounding && node.device().packs_weights() {
        let format = BlockFormat { bits, size, has_biases: zero_points.is_some() };
        let parts = [codes, scales].into_iter().chain(zero_points).collect_vec();
        let panels = node.prepared_from(&parts, format!("in panels of {format:?}"), move |parts| {
            format.pack(&parts[0], &parts[1], parts.get(2))
        });
        return linear(node, [rows, columns], 5, move |frame, x| {
            format.multiply(&pad_to_multiple(x, size)?, &frame[panels], rows)
        });
    }
    let scales = [scales, matrix(node, 2, UP_TO_FLOAT32, blocks)?];
    let weights = BlockWeights::bind(node, Blocks { codes, scales, zero_points, bits, size });
    linear(node, [rows, columns], 5, move |frame, x| {
        unless_omitted(frame, x, &|| weights.apply(frame, x, |weights, x| weights.apply(x)))
    })
}

/// `x @ DequantizeLinear(codes, scales, zero_points) + bias`, for a constant matrix with blocks along
/// `axis`, which the product sums over.
fn block_matmul(node: &mut Binder) -> Bound {
    let axis: i64 = node.attr("axis")?;
    let size = check_block_size(node.attr("block_size")?)?;
    let shape_of = |index| node.constant(index).map(|constant| constant.shape.to_vec());
    let mut dims = shape_of(1)
        .filter(|dims| dims.len() == 2 && !dims.contains(&0))
        .context("the weights are not a constant matrix")?;
    let rows = dims[1 - axis as usize];
    let columns = dims[axis as usize];
    dims[axis as usize] = (columns + size - 1) / size;
    ensure!(
        shape_of(2) == Some(dims.clone()) && (!node.has(3) || shape_of(3) == Some(dims.clone())),
        "the blocks do not fit"
    );
    ensure!(node.dtype(0)? == node.dtype(2)?, "the scales have another type than the product");

    let bits = check_bits(node.dtype(1)?.bits() as i64)?;
    let is_signed = node.dtype(1)?.carrier() == DType::I8;
    // MLX's codes are unsigned, so signed ones and their zero points move up by half of the range.
    let mut by_row = |index, types: Types, shift: bool| {
        let given = node.tensor(index, types)?;
        anyhow::Ok(node.prepared(
            given,
            format!("axis {axis} last, shifted {shift} in {bits} bits"),
            move |x| {
                let x = x.move_axis(axis, 1)?;
                if shift { x.bitcast(DType::U8)?.add(1 << (bits - 1)) } else { Ok(x) }
            },
        ))
    };
    let integers: Types =
        |dtype| matches!(dtype, DType::I8 | DType::U8 | DType::I4 | DType::U4 | DType::I2 | DType::U2);
    let codes = by_row(1, integers, is_signed)?;
    let scales = [by_row(2, UP_TO_FLOAT32, false)?, by_row(2, UP_TO_FLOAT32, false)?];
    let zero_points = match by_row(3, integers, is_signed) {
        Ok(given) => Some(given),
        Err(_) if is_signed => None,
        Err(_) => {
            let like = by_row(2, UP_TO_FLOAT32, false)?;
            Some(node.prepared(like, "zeros", |x| Array::full(x.shape(), DType::U8, 0)))
        }
    };
    let codes = node.prepared(codes, format!("packed in {bits} bits by {size}"), move |x| {
        pad_to_multiple(x, size)?.pack_codes(bits)
    });
    let weights = BlockWeights::bind(node, Blocks { codes, scales, zero_points, bits, size });
    linear(node, [rows, columns], 4, move |frame, x| weights.apply(frame, x, |weights, x| weights.apply(x)))
}

fn gather_block_quantized(node: &mut Binder) -> Bound {
    let indices = node.tensor(1, INDEX)?;
    let scales = node.tensor(2, UP_TO_FLOAT32)?;
    let gather_axis = node.attr_or("gather_axis", 0)?;
    let block_axis = node.attr_or("quantize_axis", 1)?;
    let size = check_block_size(node.attr_or("block_size", 128)?)?;
    let bits = check_bits(node.attr_or("bits", 4)?)?;
    let dtype = node.dtype(0)?;
    let integers: Types = |dtype| matches!(dtype, DType::U8 | DType::U4 | DType::I4);
    let zero_points = node.optional_tensor(3, integers)?;
    // A 4-bit table stays packed if its rows fill their bytes and are gathered whole.
    let packed_dims = node.constant(0).map(|data| data.shape.clone()).filter(|dims| {
        let is_last = |axis| axis + 1 == dims.len();
        matches!(dtype, DType::U4 | DType::I4)
            && shape::axis(gather_axis, dims.len()).is_ok_and(|axis| !is_last(axis))
            && dims[dims.len() - 1] % 2 == 0
    });
    let (data, data_bits) = match packed_dims {
        Some(mut dims) => {
            *dims.last_mut().expect("it has an axis") /= 2;
            let bytes = node.packed(0)?;
            (node.prepared(bytes, format!("as {dims:?}"), move |bytes| bytes.reshape(&dims)), 4)
        }
        None => (node.tensor(0, integers)?, if dtype == DType::U8 { bits } else { 8 }),
    };

    node.computes(move |frame| {
        let data = &frame[data];
        let scales = &frame[scales];
        let indices = &frame[indices];
        let axis = data.axis(gather_axis)?;
        let block_index = data.axis(block_axis)?;
        let last = data.rank() - 1;
        ensure!(data_bits == 8 || axis != last, "packed data cannot be gathered along its last axis");
        let mut dims = Shape::from_slice(data.shape());
        dims[last] *= 8 / data_bits;
        let mut block_dims = dims.clone();
        block_dims[block_index] = (dims[block_index] + size - 1) / size;
        ensure!(
            scales.shape() == &*block_dims,
            "the scales {scales} do not fit data of {dims:?} in blocks of {size}"
        );
        let result = [&dims[..axis], indices.shape(), &dims[axis + 1..]].concat();
        if data.size() == 0 || indices.size() == 0 {
            return Array::full(&result, scales.dtype(), 0);
        }

        // An index out of range gives zeros.
        let (picks, is_valid) = Indices::wrapped_or_zero(&indices.reshape(&[-1])?, dims[axis])?;
        let take = |x: &Array, picks: &Indices| {
            x.move_axis(axis as i64, 0)?.take_rows(picks)?.move_axis(0, axis as i64)
        };
        let block_picks = if axis == block_index { picks.blocks(size)? } else { picks.clone() };
        let spread = |by_block: Array| {
            if axis == block_index {
                return Ok(by_block);
            }
            let mut wide = Shape::from_slice(by_block.shape());
            let at = block_index as i64;
            wide.insert(block_index + 1, size.min(dims[block_index]));
            let repeated = by_block.unsqueeze(at + 1)?.broadcast_to(&wide)?;
            wide[block_index] *= wide.remove(block_index + 1);
            repeated.reshape(&wide)?.slice_axis(at, Span::new(0, dims[block_index]))
        };

        let mut codes = take(data, &picks)?;
        if data_bits < 8 {
            codes = codes.unpack_codes(data_bits, dims[last])?;
            if dtype == DType::I4 {
                codes = codes.add(8)?.bit_and(15)?.bitcast(DType::I8)?.sub(8)?;
            }
        }
        let zero_points = match frame.get(zero_points) {
            Some(given) => {
                let is_packed = dtype == DType::U8 && bits < 8;
                let mut expected = block_dims.clone();
                expected[last] = if is_packed { (expected[last] * bits + 7) / 8 } else { expected[last] };
                ensure!(
                    given.shape() == &*expected,
                    "the zero points {given} do not match the scales {scales}"
                );
                let taken = take(given, &block_picks)?;
                spread(if is_packed { taken.unpack_codes(bits, block_dims[last])? } else { taken })?
            }
            None => Array::scalar(DType::U8, if dtype == DType::U8 { 1 << (bits - 1) } else { 0 })?,
        };
        let mut scales = take(scales, &block_picks)?;
        if let Some(is_valid) = is_valid {
            scales =
                scales.keep_where(&is_valid.reshape(&[&[-1], &vec![1; last - axis][..]].concat())?, 0)?;
        }
        let scales = spread(scales)?;
        dequantize(&codes, &zero_points, &scales)?.reshape(&result)
    })
}
