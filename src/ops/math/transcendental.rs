//! Exponentials, logarithms, and circular and hyperbolic functions.

use crate::ops::common::unary;
use crate::ops::prelude::*;

pub const OPERATORS: &[Operator] = &[
    op("Exp", 6.., |node| unary(node, FLOAT, Array::exp)),
    op("Log", 6.., |node| unary(node, FLOAT, Array::log)),
    op("Erf", 9.., |node| unary(node, FLOAT, Array::erf)),
    op("Sin", 7.., |node| unary(node, FLOAT, Array::sin)),
    op("Cos", 7.., |node| unary(node, FLOAT, Array::cos)),
    op("Tan", 7.., |node| unary(node, FLOAT, Array::tan)),
    op("Asin", 7.., |node| unary(node, FLOAT, Array::asin)),
    op("Acos", 7.., |node| unary(node, FLOAT, Array::acos)),
    op("Atan", 7.., |node| unary(node, FLOAT, Array::atan)),
    op("Sinh", 9.., |node| unary(node, FLOAT, Array::sinh)),
    op("Cosh", 9.., |node| unary(node, FLOAT, Array::cosh)),
    op("Tanh", 6.., |node| unary(node, FLOAT, Array::tanh)),
    op("Asinh", 9.., |node| unary(node, FLOAT, Array::asinh)),
    op("Acosh", 9.., |node| unary(node, FLOAT, Array::acosh)),
    op("Atanh", 9.., |node| unary(node, FLOAT, Array::atanh)),
];
