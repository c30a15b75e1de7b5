//! Operators that make, select or rearrange elements.

pub mod data_dependent;
pub mod gather;
pub mod generate;
pub mod pad;
pub mod random;
pub mod rearrange;
pub mod reshape;
pub mod scatter;
pub mod slice;
