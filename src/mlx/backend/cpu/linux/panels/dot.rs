//! Sums of four products of an unsigned byte and a signed one, for which `rten-simd` has no operation.

use std::marker::PhantomData;

use rten_simd::ops::{BitOps, IntOps, NumOps};
use rten_simd::{Isa, Simd, SimdOp};

use super::register_tile::Arithmetic;

/// Its `multiply_add` takes unsigned bytes, signed bytes and int32 sums, and is exact.
pub trait Dot: Arithmetic {
    /// Whether `multiply_add_small` is the quicker one, by adding pairs of products in 16 bits.
    const HAS_SHORTCUT: bool = false;

    /// Whether `multiply_add_small` is inexact for these and some unsigned bytes.
    #[inline(always)]
    fn can_saturate<I: Isa>(_: I, _signed: I::F32) -> bool {
        false
    }

    /// The same, for unsigned bytes below 128, or for signed ones that cannot saturate.
    #[inline(always)]
    fn multiply_add_small<I: Isa>(isa: I, unsigned: I::F32, signed: I::F32, sums: I::F32) -> I::F32 {
        Self::multiply_add(isa, unsigned, signed, sums)
    }
}

/// The arithmetic of [`Dot::multiply_add_small`].
pub struct Saturating<D>(PhantomData<D>);

impl<D: Dot> Arithmetic for Saturating<D> {
    #[inline(always)]
    fn multiply_add<I: Isa>(isa: I, unsigned: I::F32, signed: I::F32, sums: I::F32) -> I::F32 {
        D::multiply_add_small(isa, unsigned, signed, sums)
    }
}

/// Like [`SimdOp`], with the machine's best [`Dot`].
pub trait DotOp: Sized {
    fn eval<I: Isa, D: Dot>(self, isa: I);

    fn dispatch(self) {
        #[cfg(target_arch = "x86_64")]
        return x86::dispatch(self);
        #[cfg(not(target_arch = "x86_64"))]
        WithPortable(self).dispatch();
    }
}

struct Portable;

impl Dot for Portable {}

impl Arithmetic for Portable {
    #[inline(always)]
    fn multiply_add<I: Isa>(isa: I, unsigned: I::F32, signed: I::F32, sums: I::F32) -> I::F32 {
        let ints = isa.i32();
        let mut unsigned: I::I32 = unsigned.reinterpret_cast();
        let mut signed: I::I32 = signed.reinterpret_cast();
        let mut sums: I::I32 = sums.reinterpret_cast();
        for _ in 0..4 {
            let a = ints.and(ints.shift_right::<24>(unsigned), ints.splat(255));
            sums = ints.mul_add(a, ints.shift_right::<24>(signed), sums);
            unsigned = ints.shift_left::<8>(unsigned);
            signed = ints.shift_left::<8>(signed);
        }
        sums.reinterpret_cast()
    }
}

#[cfg_attr(target_arch = "x86_64", allow(dead_code))]
struct WithPortable<Op>(Op);

impl<Op: DotOp> SimdOp for WithPortable<Op> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        self.0.eval::<I, Portable>(isa);
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;
    use std::mem::transmute_copy as bits;

    use rten_simd::Isa;
    use rten_simd::isa::{Avx2Isa, Avx512Isa, GenericIsa};

    use super::{Arithmetic, Dot, DotOp, Portable};

    struct Vnni;

    impl Dot for Vnni {}

    impl Arithmetic for Vnni {
        #[inline(always)]
        fn multiply_add<I: Isa>(_: I, unsigned: I::F32, signed: I::F32, sums: I::F32) -> I::F32 {
            // SAFETY: only `with_vnni` names this type, and its vectors have 512 bits.
            unsafe { bits(&_mm512_dpbusd_epi32(bits(&sums), bits(&unsigned), bits(&signed))) }
        }
    }

    /// 255 times a larger sum of two signed bytes does not fit in 16 bits.
    const LARGEST_PAIR: i16 = 128;

    struct Avx512;

    impl Arithmetic for Avx512 {
        #[inline(always)]
        fn multiply_add<I: Isa>(_: I, unsigned: I::F32, signed: I::F32, sums: I::F32) -> I::F32 {
            // SAFETY: only `with_avx512` names this type, and its vectors have 512 bits.
            unsafe {
                let a = bits(&unsigned);
                let b = bits(&signed);
                let even_a = _mm512_and_si512(a, _mm512_set1_epi16(255));
                let even = _mm512_madd_epi16(even_a, _mm512_srai_epi16::<8>(_mm512_slli_epi16::<8>(b)));
                let odd = _mm512_madd_epi16(_mm512_srli_epi16::<8>(a), _mm512_srai_epi16::<8>(b));
                bits(&_mm512_add_epi32(bits(&sums), _mm512_add_epi32(even, odd)))
            }
        }
    }

    impl Dot for Avx512 {
        const HAS_SHORTCUT: bool = true;

        #[inline(always)]
        fn can_saturate<I: Isa>(_: I, signed: I::F32) -> bool {
            // SAFETY: as above.
            unsafe {
                let pairs = _mm512_abs_epi16(_mm512_maddubs_epi16(_mm512_set1_epi8(1), bits(&signed)));
                _mm512_cmpgt_epi16_mask(pairs, _mm512_set1_epi16(LARGEST_PAIR)) != 0
            }
        }

        #[inline(always)]
        fn multiply_add_small<I: Isa>(_: I, unsigned: I::F32, signed: I::F32, sums: I::F32) -> I::F32 {
            // SAFETY: as above.
            unsafe {
                let pairs = _mm512_maddubs_epi16(bits(&unsigned), bits(&signed));
                bits(&_mm512_add_epi32(bits(&sums), _mm512_madd_epi16(pairs, _mm512_set1_epi16(1))))
            }
        }
    }

    struct Avx2;

    impl Arithmetic for Avx2 {
        #[inline(always)]
        fn multiply_add<I: Isa>(_: I, unsigned: I::F32, signed: I::F32, sums: I::F32) -> I::F32 {
            // SAFETY: only `with_avx2` names this type, and its vectors have 256 bits.
            unsafe {
                let a = bits(&unsigned);
                let b = bits(&signed);
                let even_a = _mm256_and_si256(a, _mm256_set1_epi16(255));
                let even = _mm256_madd_epi16(even_a, _mm256_srai_epi16::<8>(_mm256_slli_epi16::<8>(b)));
                let odd = _mm256_madd_epi16(_mm256_srli_epi16::<8>(a), _mm256_srai_epi16::<8>(b));
                bits(&_mm256_add_epi32(bits(&sums), _mm256_add_epi32(even, odd)))
            }
        }
    }

    impl Dot for Avx2 {
        const HAS_SHORTCUT: bool = true;

        #[inline(always)]
        fn can_saturate<I: Isa>(_: I, signed: I::F32) -> bool {
            // SAFETY: as above.
            unsafe {
                let pairs = _mm256_abs_epi16(_mm256_maddubs_epi16(_mm256_set1_epi8(1), bits(&signed)));
                _mm256_movemask_epi8(_mm256_cmpgt_epi16(pairs, _mm256_set1_epi16(LARGEST_PAIR))) != 0
            }
        }

        #[inline(always)]
        fn multiply_add_small<I: Isa>(_: I, unsigned: I::F32, signed: I::F32, sums: I::F32) -> I::F32 {
            // SAFETY: as above.
            unsafe {
                let pairs = _mm256_maddubs_epi16(bits(&unsigned), bits(&signed));
                bits(&_mm256_add_epi32(bits(&sums), _mm256_madd_epi16(pairs, _mm256_set1_epi16(1))))
            }
        }
    }

    #[target_feature(enable = "avx512f,avx512vl,avx512bw,avx512dq,avx512vnni,f16c")]
    fn with_vnni(isa: Avx512Isa, op: impl DotOp) {
        op.eval::<_, Vnni>(isa);
    }

    #[target_feature(enable = "avx512f,avx512vl,avx512bw,avx512dq,f16c")]
    pub(super) fn with_avx512(isa: Avx512Isa, op: impl DotOp) {
        op.eval::<_, Avx512>(isa);
    }

    #[target_feature(enable = "avx2,fma,f16c")]
    pub(super) fn with_avx2(isa: Avx2Isa, op: impl DotOp) {
        op.eval::<_, Avx2>(isa);
    }

    pub fn dispatch(op: impl DotOp) {
        if let Some(isa) = Avx512Isa::new().filter(|_| is_x86_feature_detected!("avx512vnni")) {
            // SAFETY: the machine has these instructions.
            unsafe { with_vnni(isa, op) }
        } else if let Some(isa) = Avx512Isa::new() {
            // SAFETY: as above.
            unsafe { with_avx512(isa, op) }
        } else if let Some(isa) = Avx2Isa::new() {
            // SAFETY: as above.
            unsafe { with_avx2(isa, op) }
        } else {
            op.eval::<_, Portable>(GenericIsa::new());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct AgreesWithPlainSums;

    impl DotOp for AgreesWithPlainSums {
        #[inline(always)]
        fn eval<I: Isa, D: Dot>(self, isa: I) {
            let mut random = fastrand::Rng::with_seed(0);
            let splat = |bytes| isa.f32().splat(f32::from_le_bytes(bytes));
            for _ in 0..1000 {
                let mut draw =
                    || [(); 4].map(|()| [0, 1, 2, 127, 128, 255, random.u8(..)][random.usize(..7)]);
                let unsigned = draw();
                let signed = draw();
                let small = unsigned.map(|byte| byte / 2);
                let before = splat(7i32.to_le_bytes());
                let allowed = if D::can_saturate(isa, splat(signed)) { small } else { unsigned };
                for (unsigned, got) in [
                    (unsigned, D::multiply_add(isa, splat(unsigned), splat(signed), before)),
                    (allowed, D::multiply_add_small(isa, splat(allowed), splat(signed), before)),
                ] {
                    let terms = unsigned.iter().zip(signed).map(|(&a, b)| i32::from(a) * i32::from(b as i8));
                    let want = 7 + terms.sum::<i32>();
                    assert!(got.to_array().as_ref().iter().all(|sum| sum.to_bits() as i32 == want));
                }
            }
        }
    }

    #[test]
    fn every_dot_product_that_this_machine_can_run_is_exact() {
        DotOp::dispatch(AgreesWithPlainSums);
        WithPortable(AgreesWithPlainSums).dispatch();
        #[cfg(target_arch = "x86_64")]
        if let Some(isa) = rten_simd::isa::Avx2Isa::new() {
            // SAFETY: the machine has these instructions.
            unsafe { x86::with_avx2(isa, AgreesWithPlainSums) };
        }
        #[cfg(target_arch = "x86_64")]
        if let Some(isa) = rten_simd::isa::Avx512Isa::new() {
            // SAFETY: as above.
            unsafe { x86::with_avx512(isa, AgreesWithPlainSums) };
        }
    }
}
