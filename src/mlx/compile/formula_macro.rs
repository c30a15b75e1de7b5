//! Formulas of several steps, which half precision would round at each.

/// `formula!(|x, alpha| ...)` computes the body from the variables of those names, as one
/// [`fused`](crate::mlx::fused) kernel in at least float32, and gives the result the type of the first.
/// The others may be arrays or float32 numbers.
macro_rules! formula {
    (|$first:ident $(, $other:ident)*| $body:expr) => {
        $crate::mlx::fused(
            [$first $(, &$crate::mlx::IntoArray::into_array($other, $crate::ir::DType::F32)?)*],
            |operands| {
                let wide = operands.iter().map($crate::mlx::Array::widen).collect::<anyhow::Result<Vec<_>>>()?;
                let [$first $(, $other)*] = wide.as_slice() else { unreachable!("one operand for each name") };
                $body?.cast(operands[0].dtype())
            },
        )
    };
}

pub(crate) use formula;
