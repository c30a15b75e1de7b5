//! Puts a formula's operations in order, and gives each a register.

use smallvec::SmallVec;

use super::functions::Function;
use crate::ir::{DType, Shape};
use crate::mlx::ops::parameters::Binary;

pub type Places = SmallVec<[usize; 3]>;

#[derive(Clone)]
pub enum Value {
    /// One of the kernel's inputs.
    Leaf(usize),
    /// It is the first step, if there is one.
    Product,
    Computed(Function, Places),
}

pub struct Step {
    /// Its operands are earlier steps.
    pub value: Value,
    pub register: usize,
}

pub struct Program {
    /// The last gives the result, which has yet to be rounded to its type.
    pub steps: Vec<Step>,
    pub registers: usize,
    pub leaf_types: Vec<DType>,
    pub dims: Shape,
    pub dtype: DType,
}

struct Ordering<'a> {
    values: &'a [(Value, DType)],
    step_of: Vec<Option<usize>>,
    steps: Vec<Value>,
}

impl Ordering<'_> {
    fn push(&mut self, value: Value) -> usize {
        self.steps.push(value);
        self.steps.len() - 1
    }

    /// The step that gives a value, after those that it needs.
    fn visit(&mut self, place: usize) -> usize {
        if let Some(step) = self.step_of[place] {
            return step;
        }
        let (value, dtype) = &self.values[place];
        let mut step = match value {
            Value::Computed(Function::Copy, operands) => self.visit(operands[0]),
            Value::Computed(function, operands) => {
                let operands = operands.iter().map(|&operand| self.visit(operand)).collect();
                self.push(Value::Computed(*function, operands))
            }
            _ => self.push(value.clone()),
        };
        let conversion = match (value, dtype) {
            _ if place == 0 => None,
            (Value::Product, DType::I32) => Some(Function::FromInt32Bits),
            (Value::Computed(..), DType::F16) => Some(Function::RoundToHalf),
            (Value::Computed(..), DType::BF16) => Some(Function::RoundToBfloat),
            (Value::Computed(..), DType::U8) => Some(Function::WrapToUint8),
            (Value::Computed(..), DType::I8) => Some(Function::WrapToInt8),
            _ => None,
        };
        if let Some(conversion) = conversion {
            step = self.push(Value::Computed(conversion, [step].into_iter().collect()));
        }
        self.step_of[place] = Some(step);
        step
    }
}

fn operands_of(value: &Value) -> &[usize] {
    if let Value::Computed(_, operands) = value { operands } else { &[] }
}

/// Joins the pairs of functions that have one of their own, which spares a pass.
fn join_pairs(values: &mut [(Value, DType)]) {
    let mut readers = vec![0; values.len()];
    values.iter().flat_map(|(value, _)| operands_of(value)).for_each(|&operand| readers[operand] += 1);
    for place in 0..values.len() {
        let Value::Computed(Function::Binary(outer), operands) = &values[place].0 else { continue };
        let joined = |[inner, other]: [usize; 2]| {
            let (Value::Computed(Function::Binary(function), first), DType::F32) = &values[inner] else {
                return None;
            };
            let function = match (function, outer) {
                (Binary::Mul, Binary::Add) => Function::MulAdd,
                (Binary::Maximum, Binary::Minimum) if inner == operands[0] => Function::Clamp,
                _ => return None,
            };
            (readers[inner] == 1).then(|| Value::Computed(function, [first[0], first[1], other].into()))
        };
        if let Some(value) = joined([operands[0], operands[1]]).or_else(|| joined([operands[1], operands[0]]))
        {
            values[place].0 = value;
        }
    }
}

impl Program {
    /// The first of `values` is the result. They refer to each other by their places.
    pub fn new(mut values: Vec<(Value, DType)>, dims: &[i64], leaf_types: Vec<DType>) -> Self {
        join_pairs(&mut values);
        let mut ordering = Ordering { values: &values, step_of: vec![None; values.len()], steps: Vec::new() };
        if let Some(product) = values.iter().position(|(value, _)| matches!(value, Value::Product)) {
            ordering.visit(product);
        }
        ordering.visit(0);

        let mut last_reader = vec![0; ordering.steps.len()];
        for (index, value) in ordering.steps.iter().enumerate() {
            operands_of(value).iter().for_each(|&operand| last_reader[operand] = index);
        }
        // For each register, the last step that reads what it holds.
        let mut held_until = Vec::new();
        let mut steps = Vec::new();
        for (index, value) in ordering.steps.into_iter().enumerate() {
            let register = held_until.iter().position(|&last| last <= index).unwrap_or_else(|| {
                held_until.push(0);
                held_until.len() - 1
            });
            held_until[register] = last_reader[index];
            steps.push(Step { value, register });
        }
        Self { steps, registers: held_until.len(), leaf_types, dims: dims.into(), dtype: values[0].1 }
    }
}
