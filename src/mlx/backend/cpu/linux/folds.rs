//! The ways to combine two elements, as types, so that each gets a vectorized loop of its own.

use std::hint::{black_box, select_unpredictable};
use std::ops::{Add, Mul};

use crate::mlx::backend::cpu::primitive::Plain;

/// Call it in a loop whose body works on a fixed array of lanes. The compiler would otherwise vectorize
/// across the iterations, with gathers, which is several times slower.
#[inline(always)]
pub fn keep_lanes_together() {
    black_box(());
}

/// Integers wrap, as in MLX.
pub trait Arithmetic: Plain + PartialOrd {
    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
}

macro_rules! arithmetic {
    ($plus:ident, $times:ident: $($type:ty),*) => {$(
        impl Arithmetic for $type {
            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                self.$plus(other)
            }

            #[inline(always)]
            fn times(self, other: Self) -> Self {
                self.$times(other)
            }
        }
    )*};
}

arithmetic!(wrapping_add, wrapping_mul: u8, i8, i32, i64);
arithmetic!(add, mul: f32, f64);

pub trait Fold<T: Copy>: Copy + Send + Sync {
    fn pair(self, total: T, term: T) -> T;

    /// Folds each term into the total at its index, as far as both go.
    #[inline(always)]
    fn each(self, totals: &mut [T], terms: &[T]) {
        for (total, &term) in totals.iter_mut().zip(terms) {
            *total = self.pair(*total, term);
        }
    }
}

/// The later one wins.
#[derive(Clone, Copy)]
pub struct Replace;

impl<T: Copy> Fold<T> for Replace {
    #[inline(always)]
    fn pair(self, _: T, term: T) -> T {
        term
    }
}

macro_rules! folds {
    ($($name:ident: |$total:pat_param, $term:ident| $body:expr;)*) => {$(
        #[derive(Clone, Copy)]
        pub struct $name;

        impl<T: Arithmetic> Fold<T> for $name {
            #[inline(always)]
            fn pair(self, $total: T, $term: T) -> T {
                $body
            }
        }
    )*};
}

#[inline(always)]
#[allow(clippy::eq_op)]
fn is_nan<T: Arithmetic>(x: T) -> bool {
    x != x
}

// NaN wins both extremes.
folds! {
    Sum: |total, term| total.plus(term);
    Product: |total, term| total.times(term);
    Max: |total, term| select_unpredictable((total > term) | is_nan(total), total, term);
    Min: |total, term| select_unpredictable((total < term) | is_nan(total), total, term);
}

/// Calls a function with the fold for a reduction as its first argument. A mean is folded as a sum.
macro_rules! with_fold {
    ($reduction:expr, $function:ident::<$type:ty>($($argument:expr),*)) => {{
        use $crate::mlx::Reduction;
        use $crate::mlx::backend::cpu::linux::folds;
        match $reduction {
            Reduction::Sum | Reduction::Mean => $function::<$type>(folds::Sum, $($argument),*),
            Reduction::Product => $function::<$type>(folds::Product, $($argument),*),
            Reduction::Max => $function::<$type>(folds::Max, $($argument),*),
            Reduction::Min => $function::<$type>(folds::Min, $($argument),*),
        }
    }};
}

pub(super) use with_fold;
