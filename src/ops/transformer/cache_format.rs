//! How a key-value cache stores its rows: as they are, or as narrow codes with a scale.

use crate::ir::minifloat::Rounding;
use crate::mlx::fused;
use crate::ops::prelude::*;
use crate::ops::quant::block_weights::pad_to_multiple;

/// 4-bit integers are stored this much higher, so that none is negative.
const INT4_OFFSET: i64 = 8;

/// The rows of one cache, which are `[.., heads, length, size]` on the way in and out.
#[derive(Clone, Copy)]
pub struct CacheFormat {
    /// The type of a code, and the scale. 4-bit codes go two to a byte, the first in the low bits.
    codes: Option<(DType, Operand<Array>)>,
}

impl CacheFormat {
    /// `part` is `k` or `v`, `element` is the type of what the cache holds, and `scale` is an input's index.
    pub fn bind(node: &mut Binder, part: &str, element: DType, scale: usize) -> Result<Self> {
        let attribute = format!("{part}_quant_type");
        let choices = [("NONE", false), ("PER_TENSOR", true), ("PER_CHANNEL", true)];
        if !node.choice(&attribute, &choices)? {
            ensure!(element == node.dtype(0)?, "a cache of {element} needs a {attribute}");
            return Ok(Self { codes: None });
        }
        let is_code = matches!(element, DType::I8 | DType::I4 | DType::F8E4M3FN | DType::F4E2M1);
        ensure!(is_code, "{attribute} does not apply to a cache of {element}");
        Ok(Self { codes: Some((element, node.tensor(scale, |dtype| dtype == DType::F32)?)) })
    }

    pub fn is_quantized(&self) -> bool {
        self.codes.is_some()
    }

    pub fn encode(&self, frame: &Frame, rows: &Array) -> Result<Array> {
        let Some((element, scale)) = self.codes else { return Ok(rows.clone()) };
        let scale = by_head(&frame[scale], rows.dim(-3)?, rows.dim(-1)?)?;
        let codes = match element {
            DType::I8 => return rows.quantize(&scale, None, DType::I8),
            DType::I4 => rows
                .quantize(&scale, Some(&Array::scalar(DType::U8, INT4_OFFSET)?), DType::U8)?
                .minimum(15)?,
            _ => rows.widen()?.div(&scale)?.encode(element, Rounding::default())?,
        };
        if element.bits() == 4 { pad_to_multiple(&codes, 2)?.pack_codes(4) } else { Ok(codes) }
    }

    /// Rows with the type and the head size of `like`.
    pub fn decode(&self, frame: &Frame, stored: &Array, like: &Array) -> Result<Array> {
        let Some((element, scale)) = self.codes else { return Ok(stored.clone()) };
        let size = like.dim(-1)?;
        let scale = by_head(&frame[scale], stored.dim(-3)?, size)?;
        let mut codes = stored.unpack_codes(element.bits() as i64, size)?;
        if element.is_minifloat() {
            codes = codes.decode(element, like.dtype())?;
        }
        let offset = Array::scalar(like.dtype(), if element == DType::I4 { INT4_OFFSET } else { 0 })?;
        fused([&codes, &offset, &scale], |x| {
            x[0].cast(DType::F32)?.sub(x[1].widen()?)?.mul(&x[2])?.cast(x[1].dtype())
        })
    }
}

fn by_head(scale: &Array, heads: i64, size: i64) -> Result<Array> {
    if scale.size() == 1 {
        return scale.reshape(&[]);
    }
    ensure!(
        scale.size() as i64 == heads * size,
        "the scale {scale} is neither one number nor one for each channel of {heads} heads of {size}"
    );
    scale.reshape(&[heads, 1, size])
}
