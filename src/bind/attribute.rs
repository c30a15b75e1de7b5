//! Attributes as Rust types.

use crate::ir::{Attribute, DType, Size, Tensor};

pub trait FromAttribute: Sized {
    /// `None` if the attribute holds something else.
    fn from_attribute(attribute: &Attribute) -> Option<Self>;
}

macro_rules! from_attribute {
    ($($type:ty: $pattern:pat => $value:expr,)*) => {$(
        impl FromAttribute for $type {
            fn from_attribute(attribute: &Attribute) -> Option<Self> {
                if let $pattern = attribute { $value } else { None }
            }
        }
    )*};
}

from_attribute! {
    i64: Attribute::Int(int) => Some(*int),
    // The CPU provider reads other numbers as true in some operators and as false in others.
    bool: Attribute::Int(int @ (0 | 1)) => Some(*int == 1),
    DType: Attribute::Int(code) => DType::from_onnx(*code),
    f32: Attribute::Float(float) => Some(*float),
    String: Attribute::String(string) => Some(string.clone()),
    Vec<i64>: Attribute::Ints(ints) => Some(ints.clone()),
    Vec<f32>: Attribute::Floats(floats) => Some(floats.clone()),
    Vec<String>: Attribute::Strings(strings) => Some(strings.clone()),
    Vec<Size>: Attribute::Sizes(sizes) => Some(sizes.clone()),
    Tensor: Attribute::Tensor(tensor) => Some(tensor.clone()),
}
