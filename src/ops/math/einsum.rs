//! Einstein summation, as diagonals, sums and matrix products. MLX never sees the equation.

use crate::ops::prelude::*;

pub const OPERATORS: &[Operator] = &[op("Einsum", 12.., einsum)];

/// The order is that of an implied output.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Label {
    /// An axis of the ellipsis, counted from its end: -1 is the last.
    Unnamed(i64),
    Letter(char),
}

/// The letters of an operand or the output, and how many of them stand before its ellipsis.
struct Term {
    letters: Vec<Label>,
    ellipsis: Option<usize>,
}

impl Term {
    fn parse(text: &str) -> Result<Self> {
        let letters = text.replacen("...", "", 1);
        ensure!(
            letters.chars().all(|c| c.is_ascii_alphabetic()),
            "the term {text:?} is not letters and one ellipsis"
        );
        Ok(Self { letters: letters.chars().map(Label::Letter).collect(), ellipsis: text.find("...") })
    }

    /// With `unnamed` axes for the ellipsis, if it has one.
    fn labels(&self, unnamed: usize) -> Vec<Label> {
        let mut labels = self.letters.clone();
        if let Some(at) = self.ellipsis {
            labels.splice(at..at, (-(unnamed as i64)..0).map(Label::Unnamed));
        }
        labels
    }
}

fn parse(equation: &str) -> Result<(Vec<Term>, Term)> {
    let equation = equation.replace(' ', "");
    let (left, right) =
        equation.split_once("->").map_or((&*equation, None), |(left, right)| (left, Some(right)));
    let inputs: Vec<_> = left.split(',').map(Term::parse).try_collect()?;
    let letters =
        inputs.iter().flat_map(|term| term.letters.clone()).sorted().dedup_with_count().collect_vec();
    let Some(right) = right else {
        let once = letters.iter().filter(|(count, _)| *count == 1).map(|&(_, letter)| letter);
        return Ok((inputs, Term { letters: once.collect(), ellipsis: Some(0) }));
    };
    let output = Term::parse(right)?;
    let known = letters.iter().filter(|(_, letter)| output.letters.contains(letter)).count();
    ensure!(
        known == output.letters.len(),
        "the output {right:?} repeats a letter, or has one that no input has"
    );
    Ok((inputs, output))
}

/// An array with a different label for each axis.
struct Labelled {
    array: Array,
    labels: Vec<Label>,
}

impl Labelled {
    /// Takes the diagonal of axes with the same label.
    fn new(array: &Array, term: &Term) -> Result<Self> {
        let mut labels = term.labels(array.rank().saturating_sub(term.letters.len()));
        let mut array = array.clone();
        ensure!(
            labels.len() == array.rank(),
            "a term of {} letters does not fit {array}",
            term.letters.len()
        );
        while let Some((a, b)) = (0..labels.len()).tuple_combinations().find(|&(a, b)| labels[a] == labels[b])
        {
            let len = array.shape()[a];
            ensure!(array.shape()[b] == len, "the axes of {array} that share a letter differ in size");
            array = array.diagonal(a, b)?;
            let label = labels.remove(b);
            labels.remove(a);
            labels.push(label);
        }
        Ok(Self { array, labels })
    }

    fn axis(&self, label: &Label) -> Option<usize> {
        self.labels.iter().position(|own| own == label)
    }

    /// One, for a label that it lacks.
    fn dim(&self, label: &Label) -> i64 {
        self.axis(label).map_or(1, |axis| self.array.shape()[axis])
    }

    fn dims(&self, labels: &[Label]) -> Vec<i64> {
        labels.iter().map(|label| self.dim(label)).collect()
    }

    fn keeping(&self, keep: impl Fn(&Label) -> bool) -> Result<Self> {
        let summed = self.labels.iter().positions(|label| !keep(label)).map(|axis| axis as i64).collect_vec();
        let array = if summed.is_empty() {
            self.array.clone()
        } else {
            self.array.reduce(Reduction::Sum, &summed, false)?
        };
        Ok(Self { array, labels: self.labels.iter().copied().filter(keep).collect() })
    }

    /// With an axis for each of `labels`, which include all of ours.
    fn arranged(&self, labels: &[Label]) -> Result<Array> {
        let order = labels.iter().filter_map(|label| Some(self.axis(label)? as i64)).collect_vec();
        self.array.transpose(&order)?.reshape(&self.dims(labels))
    }

    /// The product, summed over the labels that are not `needed`.
    fn contract(&self, other: &Self, needed: &[Label]) -> Result<Self> {
        let shared = self.labels.iter().copied().filter(|label| other.labels.contains(label)).collect_vec();
        shape::broadcast(&self.dims(&shared), &other.dims(&shared)).context("the sizes of a label differ")?;
        // An axis of size one that broadcasts lets the other operand be summed alone.
        let keep = |label: &Label| {
            needed.contains(label) || shared.contains(label) && self.dim(label) == other.dim(label)
        };
        let a = self.keeping(keep)?;
        let b = other.keeping(keep)?;
        let (batch, inner): (Vec<_>, Vec<_>) =
            shared.iter().copied().filter(keep).partition(|label| needed.contains(label));
        let own = |x: &Self| x.labels.iter().copied().filter(|label| !shared.contains(label)).collect_vec();
        let rows = own(&a);
        let columns = own(&b);
        let labels = [&*batch, &rows, &columns].concat();
        if inner.is_empty() {
            return Ok(Self { array: a.arranged(&labels)?.mul(b.arranged(&labels)?)?, labels });
        }
        let matrices = |x: &Self, rows: &[Label], columns: &[Label]| {
            let size = |labels| shape::element_count(&x.dims(labels)).map(|size| size as i64);
            x.arranged(&[&batch, rows, columns].concat())?
                .reshape(&[x.dims(&batch), vec![size(rows)?, size(columns)?]].concat())
        };
        let product = matrices(&a, &rows, &inner)?.matmul(&matrices(&b, &inner, &columns)?)?;
        let dims = [&product.shape()[..batch.len()], &a.dims(&rows), &b.dims(&columns)].concat();
        Ok(Self { array: product.reshape(&dims)?, labels })
    }
}

fn einsum(node: &mut Binder) -> Bound {
    let operands = node.tensors(NUMERIC)?;
    let (terms, output) = parse(&node.attr::<String>("equation")?)?;
    ensure!(
        terms.len() == operands.len(),
        "the equation has {} terms for {} inputs",
        terms.len(),
        operands.len()
    );
    node.computes(move |frame| {
        let mut pending: Vec<_> =
            operands.iter().zip(&terms).map(|(&x, term)| Labelled::new(&frame[x], term)).try_collect()?;
        let is_unnamed = |label: &&Label| matches!(label, Label::Unnamed(_));
        let unnamed = pending.iter().map(|x| x.labels.iter().filter(is_unnamed).count());
        let wanted = output.labels(unnamed.max().unwrap_or(0));
        let mut result = pending.remove(0);
        for (index, next) in pending.iter().enumerate() {
            let later = pending[index + 1..].iter().flat_map(|x| &x.labels);
            result = result.contract(next, &later.chain(&wanted).copied().collect_vec())?;
        }
        result.keeping(|label| wanted.contains(label))?.arranged(&wanted)
    })
}
