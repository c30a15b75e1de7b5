//! `If`, `Loop` and `Scan`: the host picks a body, or repeats one.

use crate::bind::BodyOperand;
use crate::ir::Graph;
use crate::ops::prelude::*;

const WHOLE_BODIES: &str = "Every node in its bodies must be supported";

pub const OPERATORS: &[Operator] = &[
    op("If", 1.., branch).limits(WHOLE_BODIES),
    op("Loop", 1.., repeat).limits(WHOLE_BODIES),
    op("Scan", 8.., |node| if node.version() == 8 { batched_scan(node) } else { scan(node) })
        .limits(WHOLE_BODIES),
];

pub fn single(values: &[i64], what: &str) -> Result<i64> {
    values
        .iter()
        .copied()
        .exactly_one()
        .ok()
        .with_context(|| format!("the {what} has {} elements, not one", values.len()))
}

fn branch(node: &mut Binder) -> Bound {
    let condition = node.ints(0)?;
    let count = node.output_count();
    let (then, then_graph) = node.body("then_branch")?;
    let (otherwise, else_graph) = node.body("else_branch")?;
    ensure!(
        [then_graph, else_graph].iter().all(|graph| graph.outputs.len() == count),
        "a branch has another number of outputs"
    );
    node.computes(move |frame| {
        frame.run(if single(&frame[condition], "condition")? != 0 { &then } else { &otherwise }, Vec::new())
    })
}

/// One scan output: a slice from each iteration.
#[derive(Clone)]
struct Slices {
    dtype: DType,
    /// The shape that the model declares for a slice, which is all there is after no iteration.
    declared: Shape,
    slices: Vec<Datum>,
}

impl Slices {
    /// One for each of the body's outputs from `first` on.
    fn of(body: &Graph, first: usize) -> Result<Vec<Self>> {
        let outputs = body.outputs.get(first..).context("the body has too few outputs")?;
        let new = |&output: &usize| {
            let value = &body.values[output];
            let declared = value.declared_shape.iter().flatten().map(|&dim| dim.max(0)).collect();
            Some(Self { dtype: value.dtype?, declared, slices: Vec::new() })
        };
        outputs.iter().map(new).collect::<Option<_>>().context("a scan output is not a numeric tensor")
    }

    fn push_each(frame: &Frame, all: &mut [Self], results: Vec<Datum>) -> Result<()> {
        for (slices, result) in all.iter_mut().zip(results) {
            if let (Some(array), None) = (result.on_device(), result.on_host()) {
                frame.bodies.keep(array);
            }
            slices.slices.push(result);
        }
        Ok(())
    }

    fn stack(&self) -> Result<Array> {
        let Some(first) = self.slices.first() else {
            return Array::full(&[&[0], &*self.declared].concat(), self.dtype, 0);
        };
        let differing = self.slices.iter().find(|slice| slice.shape() != first.shape());
        if let Some(other) = differing {
            bail!("cannot join slices of shapes {:?} and {:?}", first.shape(), other.shape());
        }
        let mut parts = Vec::new();
        for run in self.slices.chunk_by(|a, b| a.on_host().is_some() && b.on_host().is_some()) {
            let dims = [&[run.len() as i64], first.shape()].concat();
            parts.push(match run[0].on_host() {
                Some(tensor) => {
                    let bytes =
                        run.iter().filter_map(Datum::on_host).flat_map(Tensor::bytes).copied().collect_vec();
                    Array::from_bytes(tensor.dtype(), &dims, &bytes)?
                }
                None => run[0].array()?.reshape(&dims)?,
            });
        }
        Array::concat(&parts.iter().collect_vec(), 0)
    }
}

fn repeat(node: &mut Binder) -> Bound {
    let trips = node.optional_ints(0)?;
    let condition = node.optional_ints(1)?;
    let initial: Vec<_> = (2..node.input_count()).map(|index| node.datum(index)).try_collect()?;
    let (body, graph) = node.body("body")?;
    let empty = Slices::of(graph, 1 + initial.len())?;
    ensure!(node.output_count() <= initial.len() + empty.len(), "the body has too few outputs");
    // Bodies declare the counter and the condition as scalars or as vectors of one.
    let rank_of = |input: usize| {
        graph
            .inputs
            .get(input)
            .and_then(|&value| graph.values[value].declared_shape.as_ref())
            .map_or(0, Shape::len)
    };
    let counter_dims = vec![1; rank_of(0).min(1)];
    let condition_dims = vec![1; rank_of(1).min(1)];
    node.computes(move |frame| {
        let trips = frame.get(trips).map_or(Ok(i64::MAX), |trips| single(trips, "trip count"))?;
        let mut proceed = frame.get(condition).map_or(Ok(1), |condition| single(condition, "condition"))?;
        let mut carried = initial.iter().map(|&value| frame[value].clone()).collect_vec();
        let mut scans = empty.clone();
        let mut counter = 0;
        while counter < trips && proceed != 0 {
            let state = [
                Tensor::new(DType::I64, &counter_dims, [counter])?,
                Tensor::new(DType::Bool, &condition_dims, [true])?,
            ];
            carried = frame.run(&body, state.into_iter().map(Datum::from).chain(carried).collect())?;
            proceed = single(&carried.remove(0).tensor()?.ints(), "condition")?;
            Slices::push_each(frame, &mut scans, carried.split_off(initial.len()))?;
            counter += 1;
        }
        let stacked = scans.iter().map(|slices| slices.stack().map(Datum::from));
        carried.into_iter().map(Ok).chain(stacked).collect::<Result<Vec<_>>>()
    })
}

/// What every version of `Scan` has. Its sequences and scan outputs run along axis 0.
struct Scanner {
    body: BodyOperand,
    states: Vec<Operand<Datum>>,
    sequences: Vec<Operand<Array>>,
    backward: Vec<i64>,
    empty: Vec<Slices>,
}

/// An attribute with one integer for each of `count` things, zero by default.
fn one_each(node: &mut Binder, name: &str, count: usize) -> Result<Vec<i64>> {
    let values = node.attr_or(name, vec![0; count])?;
    ensure!(values.len() == count, "{name} does not have {count} entries");
    Ok(values)
}

impl Scanner {
    fn new(node: &mut Binder, first_state: usize, directions: &str) -> Result<Self> {
        let count = usize::try_from(node.attr::<i64>("num_scan_inputs")?)?;
        let first_sequence =
            node.input_count().checked_sub(count).filter(|&first| count > 0 && first >= first_state);
        let first_sequence = first_sequence.context("num_scan_inputs is out of range")?;
        let states: Vec<_> = (first_state..first_sequence).map(|index| node.datum(index)).try_collect()?;
        let sequences =
            (first_sequence..node.input_count()).map(|index| node.tensor(index, ANY)).try_collect()?;
        let (body, graph) = node.body("body")?;
        ensure!(node.output_count() == graph.outputs.len(), "the body has another number of outputs");
        Ok(Self {
            body,
            empty: Slices::of(graph, states.len())?,
            states,
            sequences,
            backward: one_each(node, directions, count)?,
        })
    }

    fn run(
        &self,
        frame: &Frame,
        mut states: Vec<Datum>,
        sequences: &[Array],
    ) -> Result<(Vec<Datum>, Vec<Slices>)> {
        let length = sequences[0].dim(0)?;
        ensure!(
            sequences.iter().all(|sequence| sequence.shape().first() == Some(&length)),
            "the scan inputs differ in length"
        );
        let read = |sequence: &Array| {
            let has_small_rows = sequence.size() <= Tensor::SMALL * length as usize;
            (sequence.is_on_host() && has_small_rows).then(|| sequence.read_back()).transpose()
        };
        let on_host: Vec<_> = sequences.iter().map(read).try_collect()?;
        let mut scans = self.empty.clone();
        for step in 0..length {
            for ((sequence, on_host), &backward) in sequences.iter().zip(&on_host).zip(&self.backward) {
                let index = if backward != 0 { length - 1 - step } else { step };
                states.push(match on_host {
                    Some(tensor) => tensor.row(index as usize)?.into(),
                    None => row(sequence, index)?.into(),
                });
            }
            states = frame.run(&self.body, states)?;
            Slices::push_each(frame, &mut scans, states.split_off(self.states.len()))?;
        }
        Ok((states, scans))
    }
}

fn row(x: &Array, index: i64) -> Result<Array> {
    x.slice_axis(0, Span::new(index, 1))?.reshape(&x.shape()[1..])
}

fn scan(node: &mut Binder) -> Bound {
    let scanner = Scanner::new(node, 0, "scan_input_directions")?;
    let input_axes = one_each(node, "scan_input_axes", scanner.sequences.len())?;
    let output_axes = one_each(node, "scan_output_axes", scanner.empty.len())?;
    let prepends = one_each(node, "scan_output_directions", scanner.empty.len())?;
    node.computes(move |frame| {
        let sequences: Vec<_> = scanner
            .sequences
            .iter()
            .zip(&input_axes)
            .map(|(&x, &axis)| frame[x].move_axis(axis, 0))
            .try_collect()?;
        let (mut results, scans) = scanner.run(
            frame,
            scanner.states.iter().map(|&state| frame[state].clone()).collect(),
            &sequences,
        )?;
        for ((mut slices, &axis), &prepend) in scans.into_iter().zip(&output_axes).zip(&prepends) {
            if prepend != 0 {
                slices.slices.reverse();
            }
            results.push(slices.stack()?.move_axis(0, axis)?.into());
        }
        Ok(results)
    })
}

/// Opset 8 scans each row of a batch apart, to its own length, and pads the outputs with zeros.
fn batched_scan(node: &mut Binder) -> Bound {
    let lengths = node.optional_ints(0)?;
    let scanner = Scanner::new(node, 1, "directions")?;
    node.computes(move |frame| {
        let first = &frame[scanner.sequences[0]];
        let batch = first.dim(0)?;
        let longest = first.dim(1)?;
        let lengths = frame.get(lengths).cloned().unwrap_or_else(|| vec![longest; batch as usize]);
        ensure!(
            batch > 0 && lengths.len() as i64 == batch,
            "there is not one length for each row of {first}"
        );
        let mut outputs = vec![Vec::new(); scanner.states.len() + scanner.empty.len()];
        for (index, length) in (0..).zip(lengths) {
            let states = scanner
                .states
                .iter()
                .map(|&state| row(frame[state].array()?, index).map(Datum::from))
                .try_collect()?;
            let sequences: Vec<_> = scanner
                .sequences
                .iter()
                .map(|&x| row(&frame[x], index)?.slice_axis(0, Span::new(0, length)))
                .try_collect()?;
            let (states, scans) = scanner.run(frame, states, &sequences)?;
            let padded = scans.iter().map(|slices| {
                let stacked = slices.stack()?;
                stacked.pad(&[vec![(0, longest - length)], vec![(0, 0); stacked.rank() - 1]].concat(), 0)
            });
            for (rows, result) in
                outputs.iter_mut().zip(states.iter().map(|state| state.array().cloned()).chain(padded))
            {
                rows.push(result?.unsqueeze(0)?);
            }
        }
        outputs.iter().map(|rows| Array::concat(&rows.iter().collect_vec(), 0)).collect::<Result<Vec<_>>>()
    })
}
