//! Element types, and single elements of any of them.

use std::fmt;

use half::{bf16, f16};

macro_rules! dtypes {
    ($($variant:ident = $code:literal, $name:literal, $bits:literal;)*) => {
        /// ONNX's numeric and boolean element types.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum DType { $($variant),* }

        impl DType {
            /// The type with this `TensorProto.DataType` code.
            pub fn from_onnx(code: i64) -> Option<Self> {
                match code { $($code => Some(Self::$variant),)* _ => None }
            }

            pub fn bits(self) -> usize {
                match self { $(Self::$variant => $bits),* }
            }
        }

        impl fmt::Display for DType {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str(match self { $(Self::$variant => $name),* })
            }
        }
    };
}

dtypes! {
    F32 = 1, "float32", 32;
    U8 = 2, "uint8", 8;
    I8 = 3, "int8", 8;
    U16 = 4, "uint16", 16;
    I16 = 5, "int16", 16;
    I32 = 6, "int32", 32;
    I64 = 7, "int64", 64;
    Bool = 9, "bool", 8;
    F16 = 10, "float16", 16;
    F64 = 11, "float64", 64;
    U32 = 12, "uint32", 32;
    U64 = 13, "uint64", 64;
    BF16 = 16, "bfloat16", 16;
    F8E4M3FN = 17, "float8e4m3fn", 8;
    F8E4M3FNUZ = 18, "float8e4m3fnuz", 8;
    F8E5M2 = 19, "float8e5m2", 8;
    F8E5M2FNUZ = 20, "float8e5m2fnuz", 8;
    U4 = 21, "uint4", 4;
    I4 = 22, "int4", 4;
    F4E2M1 = 23, "float4e2m1", 4;
    F8E8M0 = 24, "float8e8m0", 8;
    U2 = 25, "uint2", 2;
    I2 = 26, "int2", 2;
}

/// One element, exact for every type.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Number {
    Int(i128),
    Float(f64),
}

// Inlined, these conversions run ahead of the match on the other variant's padding, which valgrind
// reports in every host.

#[inline(never)]
fn int_to_float(int: i128) -> f64 {
    int as f64
}

#[inline(never)]
fn float_to_int(float: f64) -> i128 {
    float as i128
}

impl Number {
    pub fn to_f64(self) -> f64 {
        match self {
            Self::Int(int) => int_to_float(int),
            Self::Float(float) => float,
        }
    }

    /// Truncates toward zero.
    pub fn to_int(self) -> i128 {
        match self {
            Self::Int(int) => int,
            Self::Float(float) => float_to_int(float),
        }
    }
}

macro_rules! numbers_from {
    ($variant:ident: $($type:ty),*) => {$(
        impl From<$type> for Number {
            fn from(value: $type) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}
numbers_from!(Int: bool, u8, i8, u16, i16, u32, i32, u64, i64);
numbers_from!(Float: f16, bf16, f32, f64);

impl DType {
    /// The type that holds this one in a tensor or an array. MLX lacks the narrow types, so each of
    /// their elements takes a byte: its value for integers, its bit pattern for floats.
    pub fn carrier(self) -> Self {
        use DType::*;
        match self {
            I4 | I2 => I8,
            U4 | U2 | F4E2M1 | F8E4M3FN | F8E4M3FNUZ | F8E5M2 | F8E5M2FNUZ | F8E8M0 => U8,
            native => native,
        }
    }

    /// Bytes that one element takes in a tensor or an array.
    pub fn size(self) -> usize {
        self.bits().div_ceil(8)
    }

    pub fn is_float(self) -> bool {
        self.is_half() || matches!(self, Self::F32 | Self::F64)
    }

    pub fn is_half(self) -> bool {
        matches!(self, Self::F16 | Self::BF16)
    }

    pub fn is_signed_int(self) -> bool {
        matches!(self, Self::I8 | Self::I16 | Self::I32 | Self::I64)
    }

    pub fn is_int(self) -> bool {
        self.is_signed_int() || matches!(self, Self::U8 | Self::U16 | Self::U32 | Self::U64)
    }

    /// The values below and above all others: infinities for floats.
    pub fn extremes(self) -> (Number, Number) {
        let span = if self == Self::Bool { 2 } else { 1i128 << self.bits() };
        if self.is_float() {
            (f64::NEG_INFINITY.into(), f64::INFINITY.into())
        } else if self.carrier().is_signed_int() {
            (Number::Int(-span / 2), Number::Int(span / 2 - 1))
        } else {
            (Number::Int(0), Number::Int(span - 1))
        }
    }

    /// Reads one element from its `size()` bytes.
    pub fn decode(self, bytes: &[u8]) -> Number {
        let mut word = [0; 8];
        word[..bytes.len()].copy_from_slice(bytes);
        let bits = u64::from_le_bytes(word);
        let unused = 64 - 8 * self.size();
        match self.carrier() {
            Self::F16 => f16::from_bits(bits as u16).into(),
            Self::BF16 => bf16::from_bits(bits as u16).into(),
            Self::F32 => f32::from_bits(bits as u32).into(),
            Self::F64 => f64::from_bits(bits).into(),
            signed if signed.is_signed_int() => ((bits << unused) as i64 >> unused).into(),
            _ => bits.into(),
        }
    }

    /// Appends one element: floats round to nearest, integers wrap.
    pub fn encode(self, number: Number, bytes: &mut Vec<u8>) {
        let bits = match (self, number) {
            (Self::Bool, _) => u64::from(number.to_f64() != 0.0),
            (Self::F16, _) => f16::from_f64(number.to_f64()).to_bits().into(),
            (Self::BF16, _) => bf16::from_f64(number.to_f64()).to_bits().into(),
            (Self::F32, Number::Int(int)) => (int as f32).to_bits().into(),
            (Self::F32, Number::Float(float)) => (float as f32).to_bits().into(),
            (Self::F64, _) => number.to_f64().to_bits(),
            _ => number.to_int() as u64,
        };
        bytes.extend_from_slice(&bits.to_le_bytes()[..self.size()]);
    }

    /// Bytes that ONNX stores `count` elements in: types under 8 bits share bytes, low bits first.
    pub fn packed_size(self, count: usize) -> usize {
        if self.bits() < 8 { count.div_ceil(8 / self.bits()) } else { count.saturating_mul(self.size()) }
    }

    /// Spreads a type under 8 bits from ONNX's storage to one element a byte.
    pub fn unpack(self, packed: &[u8], elements: &mut [u8]) {
        let bits = self.bits();
        let per_byte = 8 / self.bits();
        for (index, element) in elements.iter_mut().enumerate() {
            let top = packed[index / per_byte] << (8 - bits * (index % per_byte + 1));
            let signed = self.carrier() == Self::I8;
            *element = if signed { (top as i8 >> (8 - bits)) as u8 } else { top >> (8 - bits) };
        }
    }

    /// The inverse of [`Self::unpack`].
    pub fn pack(self, elements: &[u8], packed: &mut [u8]) {
        let bits = self.bits();
        for (byte, group) in packed.iter_mut().zip(elements.chunks(8 / bits)) {
            *byte = group.iter().rev().fold(0, |byte, element| byte << bits | element & ((1 << bits) - 1));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn extremes_survive_encoding() {
        for dtype in (0..30).filter_map(DType::from_onnx).filter(|dtype| dtype.carrier() == *dtype) {
            for number in <[Number; 2]>::from(dtype.extremes()) {
                let mut bytes = Vec::new();
                dtype.encode(number, &mut bytes);
                assert_eq!(dtype.decode(&bytes), number, "{dtype}");
            }
        }
    }

    #[test]
    fn narrow_types_pack_low_bits_first() {
        let mut elements = [0; 3];
        DType::I4.unpack(&[0x7F, 0x08], &mut elements);
        assert_eq!(elements.map(|byte| byte as i8), [-1, 7, -8]);

        let mut rng = fastrand::Rng::with_seed(1);
        for dtype in [DType::I4, DType::U4, DType::I2, DType::U2] {
            let packed: Vec<u8> = (0..64).map(|_| rng.u8(..)).collect();
            let mut elements = vec![0; 64 * 8 / dtype.bits()];
            let mut again = vec![0; 64];
            dtype.unpack(&packed, &mut elements);
            dtype.pack(&elements, &mut again);
            assert_eq!(again, packed);
        }
    }
}
