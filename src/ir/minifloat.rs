//! The floats of 8 and 4 bits, one element at a time.

use super::DType::{self, *};

/// How a value becomes a minifloat.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Rounding {
    /// Whether a value out of range becomes the nearest finite one, and not NaN or infinity.
    pub saturate: bool,
    /// For float8e8m0 alone. The others round to nearest, ties to even.
    pub direction: Direction,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Direction {
    Up,
    Down,
    Nearest,
}

impl Default for Rounding {
    fn default() -> Self {
        Self { saturate: true, direction: Direction::Up }
    }
}

impl DType {
    pub fn is_minifloat(self) -> bool {
        self == F8E8M0 || Format::of(self).is_some()
    }
}

/// A float with a sign and a mantissa.
struct Format {
    mantissa_bits: i32,
    /// The exponent of the least normal value.
    least_exponent: i32,
    /// Codes: of the largest finite value, of what an overflow gives, and of NaN.
    largest: u8,
    overflow: u8,
    nan: u8,
    sign: u8,
}

impl Format {
    fn of(dtype: DType) -> Option<Self> {
        let (mantissa_bits, least_exponent, largest, overflow, nan) = match dtype {
            F8E4M3FN => (3, -6, 0x7E, 0x7F, 0x7F),
            F8E4M3FNUZ => (3, -7, 0x7F, 0x80, 0x80),
            F8E5M2 => (2, -14, 0x7B, 0x7C, 0x7F),
            F8E5M2FNUZ => (2, -15, 0x7F, 0x80, 0x80),
            // It has no NaN, which becomes negative zero.
            F4E2M1 => (1, 0, 0x7, 0x7, 0x8),
            _ => return None,
        };
        Some(Self { mantissa_bits, least_exponent, largest, overflow, nan, sign: 1 << (dtype.bits() - 1) })
    }

    fn has_negative_zero(&self) -> bool {
        self.overflow != self.sign
    }
}

const E8M0_BIAS: i32 = 127;
const E8M0_NAN: u8 = 0xFF;

/// `dtype` is a minifloat.
pub fn decode(dtype: DType, code: u8) -> f64 {
    let Some(format) = Format::of(dtype) else {
        return if code == E8M0_NAN { f64::NAN } else { libm::ldexp(1.0, i32::from(code) - E8M0_BIAS) };
    };
    let magnitude = code & (format.sign - 1);
    let value = if magnitude <= format.largest && (code != format.sign || format.has_negative_zero()) {
        let binade = (i32::from(magnitude) >> format.mantissa_bits).max(1) - 1;
        let steps = i32::from(magnitude) - (binade << format.mantissa_bits);
        libm::ldexp(steps.into(), binade + format.least_exponent - format.mantissa_bits)
    } else if magnitude == format.overflow && format.overflow != format.nan {
        f64::INFINITY
    } else {
        f64::NAN
    };
    if code & format.sign == 0 { value } else { -value }
}

/// `dtype` is a minifloat.
pub fn encode(dtype: DType, value: f64, rounding: Rounding) -> u8 {
    let Some(format) = Format::of(dtype) else { return encode_power_of_two(value, rounding) };
    let exponent = libm::ilogb(value).clamp(format.least_exponent, E8M0_BIAS);
    let steps = libm::ldexp(value.abs(), format.mantissa_bits - exponent).round_ties_even();
    let code = match steps + f64::from((exponent - format.least_exponent) << format.mantissa_bits) {
        _ if value.is_nan() => format.nan,
        code if code <= format.largest.into() => code as u8,
        _ if rounding.saturate => format.largest,
        _ => format.overflow,
    };
    let negative = value.is_sign_negative() && (code != 0 || format.has_negative_zero());
    if negative { code | format.sign } else { code }
}

fn encode_power_of_two(value: f64, rounding: Rounding) -> u8 {
    let clamped = value.clamp(decode(F8E8M0, 0), decode(F8E8M0, E8M0_NAN - 1));
    if value.is_nan() || clamped != value && !rounding.saturate {
        return E8M0_NAN;
    }
    let exponent = libm::ilogb(clamped);
    let rounds_up = match (rounding.direction, libm::ldexp(clamped, -exponent)) {
        (Direction::Up, mantissa) => mantissa > 1.0,
        (Direction::Nearest, mantissa) => mantissa >= 1.5,
        (Direction::Down, _) => false,
    };
    (exponent + E8M0_BIAS) as u8 + u8::from(rounds_up)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_finite_code_survives_decoding() {
        for dtype in (0..30).filter_map(DType::from_onnx).filter(|dtype| dtype.is_minifloat()) {
            for code in (0..=u8::MAX >> (8 - dtype.bits())).filter(|&code| decode(dtype, code).is_finite()) {
                assert_eq!(encode(dtype, decode(dtype, code), Rounding::default()), code, "{dtype}");
            }
        }
    }
}
