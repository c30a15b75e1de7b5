//! `Sizes`, which stands for all the shape arithmetic behind one value.

use crate::ir::Size;
use crate::ops::prelude::*;

pub fn sizes(node: &mut Binder) -> Bound {
    let shapes: Vec<_> = (0..node.input_count()).map(|index| node.shape(index)).try_collect()?;
    let sizes: Vec<Size> = node.attr("sizes")?;
    let dims = if node.attr("is_scalar")? { vec![] } else { vec![sizes.len() as i64] };
    let evaluate = move |frame: &Frame| {
        let mut bytes = Vec::with_capacity(sizes.len() * size_of::<i64>());
        for size in &sizes {
            bytes.extend(size.evaluate(&|tensor| &frame[shapes[tensor]])?.to_le_bytes());
        }
        Tensor::from_bytes(DType::I64, &dims, bytes)
    };
    Ok(node.computes(evaluate.clone())?.or_on_host(move |frame| evaluate(frame).ok()))
}
