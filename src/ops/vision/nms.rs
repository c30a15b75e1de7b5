//! Non-maximum suppression. Each choice depends on those before it, so the host makes them.

use crate::ops::prelude::*;

pub const OPERATORS: &[Operator] =
    &[op("NonMaxSuppression", 10.., non_max_suppression).limits("Waits for the device")];

/// The least and the greatest coordinate on each axis.
#[derive(Clone, Copy)]
struct Rectangle([(f32, f32); 2]);

impl Rectangle {
    fn new(given: &[f32], is_centred: bool) -> Self {
        Self([0, 1].map(|axis| {
            let a = given[axis];
            let b = given[axis + 2];
            if is_centred { (a - b / 2.0, a + b / 2.0) } else { (a.min(b), a.max(b)) }
        }))
    }

    fn area(self) -> f32 {
        self.0.iter().map(|(low, high)| (high - low).max(0.0)).product()
    }

    /// NaN if neither has an area.
    fn intersection_over_union(self, other: Self) -> f32 {
        let common =
            [0, 1].map(|axis| (self.0[axis].0.max(other.0[axis].0), self.0[axis].1.min(other.0[axis].1)));
        let shared = Self(common).area();
        shared / (self.area() + other.area() - shared)
    }
}

/// The best-scored boxes that pass `threshold` and overlap no better one by more than `overlap`.
fn choose(
    boxes: &[Rectangle],
    scores: &[f32],
    most: usize,
    overlap: f32,
    threshold: Option<f32>,
) -> Vec<usize> {
    let passing = scores.iter().positions(|&score| threshold.is_none_or(|threshold| score > threshold));
    let mut chosen = Vec::<usize>::new();
    // Adding zero makes the two zeros tie.
    for candidate in passing.sorted_by(|&a, &b| (scores[b] + 0.0).total_cmp(&(scores[a] + 0.0))) {
        if chosen.len() == most {
            break;
        }
        if !chosen.iter().any(|&better| boxes[better].intersection_over_union(boxes[candidate]) > overlap) {
            chosen.push(candidate);
        }
    }
    chosen
}

fn floats(tensor: &Tensor) -> Vec<f32> {
    tensor.bytes().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect()
}

fn non_max_suppression(node: &mut Binder) -> Bound {
    let single: Types = |dtype| dtype == DType::F32;
    let boxes = node.host_tensor(0, single)?;
    let scores = node.host_tensor(1, single)?;
    let most = node.optional_ints(2)?;
    let [overlap, threshold] = [3, 4].map(|index| node.optional(index, Binder::floats));
    let overlap = overlap?;
    let threshold = threshold?;
    let is_centred = node.attr_or("center_point_box", false)?;
    node.computes(move |frame| {
        let boxes = &frame[boxes];
        let scores = &frame[scores];
        let (classes, count) = match (boxes.shape(), scores.shape()) {
            (&[a, b, 4], &[images, classes, count]) if (a, b) == (images, count) => {
                (classes as usize, count as usize)
            }
            (boxes, scores) => bail!("boxes of shape {boxes:?} do not fit scores of shape {scores:?}"),
        };
        let first = |operand| frame.get(operand).and_then(|values: &Vec<f64>| Some(*values.first()? as f32));
        let most = frame.get(most).and_then(|most| most.first()).map_or(0, |&most| most.max(0) as usize);
        let overlap = first(overlap).unwrap_or(0.0);
        let threshold = first(threshold);
        ensure!((0.0..=1.0).contains(&overlap), "iou_threshold {overlap} is outside [0, 1]");
        let boxes = floats(boxes).chunks(4).map(|given| Rectangle::new(given, is_centred)).collect_vec();
        let mut rows = Vec::new();
        for (index, scores) in floats(scores).chunks(count.max(1)).enumerate() {
            let image = index / classes;
            let class = index % classes;
            let chosen = choose(&boxes[image * count..], scores, most, overlap, threshold);
            rows.extend(chosen.into_iter().flat_map(|at| [image, class, at].map(|number| number as i64)));
        }
        Tensor::new(DType::I64, &[rows.len() as i64 / 3, 3], rows)
    })
}
