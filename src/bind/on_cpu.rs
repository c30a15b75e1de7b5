//! Turns a node's lowering for the CPU into one that the host computes in the middle of a GPU's run.

use std::rc::Rc;

use anyhow::{Result, ensure};
use itertools::Itertools;

use super::{Datum, Entry, Frame, Lowering, Need, Source};
use crate::ir::{DType, Tensor};
use crate::mlx::{self, Array};

/// `dtypes` has each output's type, where that is known.
pub(super) fn on_cpu(mut lowering: Lowering, dtypes: Vec<Option<DType>>) -> Result<Lowering> {
    let mut is_array = Vec::new();
    for operand in &mut lowering.operands {
        let (source, need) = operand.as_mut().map(|(source, need)| (&*source, need)).unzip();
        ensure!(
            matches!(source, Some(Source::Value(_) | Source::Constant(_))) && lowering.bodies.is_empty(),
            "float64 is not supported on the GPU"
        );
        let need = need.filter(|need| **need == Need::Array);
        is_array.push(need.is_some());
        need.into_iter().for_each(|need| *need = Need::Tensor);
    }
    let has_one_result = dtypes.len() == 1;
    let build = lowering.build;
    let compute = Rc::new(move |frame: &Frame| -> Result<Vec<Tensor>> {
        mlx::computed_on_cpu(|| {
            let entry = |(entry, &is_array): (&Entry, &bool)| match entry {
                Entry::Datum(datum) if is_array => Array::from_tensor(datum.tensor()?).map(Entry::Array),
                _ => Ok(entry.clone()),
            };
            let entries = frame.entries.iter().zip(&is_array).map(entry).try_collect()?;
            let typed = |(result, dtype): (&Datum, &Option<DType>)| match dtype {
                Some(dtype) => result.array()?.cast(*dtype),
                None => result.array().cloned(),
            };
            build(&Frame { entries, bodies: frame.bodies })?.iter().zip(&dtypes).map(typed).collect()
        })
    });
    let mut wrapped = Lowering::new({
        let compute = Rc::clone(&compute);
        move |frame| compute(frame)
    });
    if has_one_result {
        let direct = lowering.host;
        wrapped = wrapped.or_on_host(move |frame| {
            let is_small = |entry: &Entry| match entry {
                Entry::Datum(datum) => datum.on_host().is_some_and(|one| one.size() <= Tensor::SMALL),
                _ => true,
            };
            let direct = direct.as_ref().filter(|_| frame.entries.iter().all(is_small));
            direct.and_then(|direct| direct(frame)).or_else(|| compute(frame).ok()?.pop())
        });
    }
    Ok(Lowering { operands: lowering.operands, ..wrapped })
}
