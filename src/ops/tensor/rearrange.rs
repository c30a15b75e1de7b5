//! Repeating, masking and reordering elements by their position.

use crate::ops::prelude::*;

pub const OPERATORS: &[Operator] = &[
    op("Tile", 6.., tile),
    op("Trilu", 14.., trilu),
    op("Trilu", 1.., trilu).domain("com.microsoft"),
    op("OneHot", 9.., one_hot),
    op("DepthToSpace", 1.., depth_to_space),
    op("SpaceToDepth", 1.., space_to_depth),
    op("ReverseSequence", 10.., reverse_sequence),
];

fn tile(node: &mut Binder) -> Bound {
    let data = node.tensor(0, ANY)?;
    let repeats = node.ints(1)?;
    node.views(data, move |frame| {
        let x = &frame[data];
        let repeats = &frame[repeats];
        let fits = repeats.len() == x.rank() && repeats.iter().all(|&times| times >= 0);
        ensure!(fits, "the repeats {repeats:?} do not fit {x}");
        // Axes of size one come last, because repeating them copies nothing.
        let mut axes = (0..x.rank()).sorted_by_key(|&axis| x.shape()[axis] == 1);
        axes.try_fold(x.clone(), |x, axis| x.repeat_axis(axis, repeats[axis], 1))
    })
}

fn trilu(node: &mut Binder) -> Bound {
    let data = node.tensor(0, ANY)?;
    let offset = node.optional_ints(1)?;
    let upper = node.attr_or("upper", true)?;
    node.computes(move |frame| {
        let x = &frame[data];
        let offset = frame.get(offset).map_or(&[0][..], Vec::as_slice);
        let (&[.., rows, columns], &[offset]) = (x.shape(), offset) else {
            bail!("expected matrices and one offset, got {x} and {offset:?}");
        };
        if x.size() == 0 {
            return Ok(x.clone());
        }
        let diagonal = Array::table(rows, |row| row + offset.clamp(-rows, columns))?.unsqueeze(1)?;
        let column = Array::table(columns, |column| column)?;
        x.keep_where(&if upper { column.greater_equal(diagonal)? } else { column.less_equal(diagonal)? }, 0)
    })
}

fn one_hot(node: &mut Binder) -> Bound {
    let indices = node.tensor(0, NUMERIC)?;
    let depth = node.floats(1)?;
    let values = node.tensor(2, ANY)?;
    let axis = node.attr_or("axis", -1)?;
    node.computes(move |frame| {
        let depth = &frame[depth];
        let values = &frame[values];
        ensure!(depth.len() == 1 && depth[0] >= 1.0, "the depth {depth:?} is not one positive number");
        ensure!(values.shape() == [2], "the values {values} are not one for off and one for on");
        let depth = depth[0] as i64;
        let indices = frame[indices].cast(DType::I64)?.unsqueeze(axis)?;
        let classes = Array::iota(depth, DType::I64)?.laid_along(indices.axis(axis)?, indices.rank())?;
        let hot = indices.add(depth)?.keep_where(&indices.less(0)?, &indices)?.equal(classes)?;
        let value = |at| values.slice_axis(0, Span::new(at, 1));
        value(1)?.keep_where(&hot, value(0)?)
    })
}

/// The side of a block, and whether the channel varies more slowly than the place in the block.
fn blocks(node: &mut Binder) -> Result<(i64, bool)> {
    let side = node.attr("blocksize")?;
    ensure!((1..=i32::MAX.into()).contains(&side), "blocksize = {side} is out of range");
    Ok((side, node.choice("mode", &[("DCR", false), ("CRD", true)])?))
}

// Both of these leave their result channels-last in memory, as the convolutions around them want.
fn depth_to_space(node: &mut Binder) -> Bound {
    let data = node.tensor(0, ANY)?;
    let (side, channel_first) = blocks(node)?;
    node.views(data, move |frame| {
        let [batch, depth, height, width] = frame[data].dims()?;
        let channels = depth / (side * side);
        ensure!(depth % (side * side) == 0, "{depth} channels do not make blocks of {side} by {side}");
        let (block, order) = if channel_first {
            ([channels, side, side], [0, 4, 2, 5, 3, 1])
        } else {
            ([side, side, channels], [0, 4, 1, 5, 2, 3])
        };
        let split = frame[data].reshape(&[&[batch][..], &block, &[height, width]].concat())?;
        split.transpose(&order)?.reshape(&[batch, height * side, width * side, channels])?.move_axis(3, 1)
    })
}

fn space_to_depth(node: &mut Binder) -> Bound {
    let data = node.tensor(0, ANY)?;
    let (side, channel_first) = blocks(node)?;
    node.views(data, move |frame| {
        let [batch, channels, height, width] = frame[data].dims()?;
        ensure!(
            height % side == 0 && width % side == 0,
            "{height} by {width} does not divide into blocks of {side}"
        );
        let rows = height / side;
        let columns = width / side;
        let depth = shape::element_count(&[channels, side, side])?;
        let order = if channel_first { [0, 2, 4, 1, 3, 5] } else { [0, 2, 4, 3, 5, 1] };
        let split = frame[data].reshape(&[batch, channels, rows, side, columns, side])?;
        split.transpose(&order)?.reshape(&[batch, rows, columns, depth as i64])?.move_axis(3, 1)
    })
}

fn reverse_sequence(node: &mut Binder) -> Bound {
    let data = node.tensor(0, ANY)?;
    let lengths = node.tensor(1, INDEX)?;
    let time = node.attr_or("time_axis", 0)?;
    let batch = node.attr_or("batch_axis", 1)?;
    ensure!(matches!((time, batch), (0, 1) | (1, 0)), "time_axis and batch_axis are not the first two axes");
    node.computes(move |frame| {
        let x = &frame[data];
        let lengths = &frame[lengths];
        let steps = x.dim(time)?;
        ensure!(lengths.shape() == [x.dim(batch)?], "the lengths {lengths} do not fit {x}");
        let lengths = lengths.within(0..=steps, "input length")?.laid_along(batch as usize, x.rank())?;
        let step = Array::iota(steps, lengths.dtype())?.laid_along(time as usize, x.rank())?;
        x.take_along(&lengths.sub(1)?.sub(&step)?.keep_where(&step.less(&lengths)?, &step)?, time)
    })
}
