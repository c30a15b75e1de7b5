//! Resize and Upsample, one axis at a time.

mod axis;

use axis::{Axis, Filter, Rounding, Transform};

use crate::mlx::Tap;
use crate::ops::prelude::*;
use crate::ops::tensor::pad::listed_axes;

const LIMITS: &str = "float64 only in nearest mode. Interpolated integers may differ by one. Antialiased int8 keeps its negative values";

pub const OPERATORS: &[Operator] =
    &[op("Resize", 10.., resize).limits(LIMITS), op("Upsample", 7.., resize).limits(LIMITS)];

const TRANSFORMS: &[(&str, Transform)] = &[
    ("half_pixel", Transform::HalfPixel),
    ("half_pixel_symmetric", Transform::HalfPixelSymmetric),
    ("pytorch_half_pixel", Transform::PytorchHalfPixel),
    ("align_corners", Transform::AlignCorners),
    ("asymmetric", Transform::Asymmetric),
    ("tf_half_pixel_for_nn", Transform::TfHalfPixel),
    ("tf_crop_and_resize", Transform::Crop),
];

const ROUNDINGS: &[(&str, Rounding)] = &[
    ("round_prefer_floor", Rounding::HalfDown),
    ("round_prefer_ceil", Rounding::HalfUp),
    ("floor", Rounding::Floor),
    ("ceil", Rounding::Ceil),
];

/// Chooses the one scale that keeps the aspect ratio.
type Policy = fn(f32, f32) -> f32;

const POLICIES: &[(&str, Option<Policy>)] =
    &[("stretch", None), ("not_larger", Some(f32::min)), ("not_smaller", Some(f32::max))];

/// The inputs and attributes that say what size each axis gets.
struct Geometry {
    transform: Transform,
    axes: Option<Vec<i64>>,
    policy: Option<Policy>,
    crop: Option<Operand<Vec<f64>>>,
    scales: Option<Operand<Vec<f64>>>,
    fixed_scales: Vec<f32>,
    sizes: Option<Operand<Vec<i64>>>,
}

impl Geometry {
    fn bind(node: &mut Binder) -> Result<Self> {
        let is_old = node.version() < 11;
        let transform = if is_old {
            Transform::Asymmetric
        } else {
            node.choice("coordinate_transformation_mode", TRANSFORMS)?
        };
        let mut floats = |index| node.optional(index, Binder::floats);
        let crop = if transform == Transform::Crop { floats(1)? } else { None };
        let scales = floats(if is_old { 1 } else { 2 })?;
        node.ignore_input(1);
        Ok(Self {
            transform,
            axes: node.optional_attr("axes")?.filter(|axes: &Vec<i64>| !axes.is_empty()),
            policy: node.choice("keep_aspect_ratio_policy", POLICIES)?,
            crop,
            scales,
            fixed_scales: node.attr_or("scales", Vec::new())?,
            sizes: node.optional_ints(3)?,
        })
    }

    /// The scale and the new size of each of `dims`.
    fn targets(&self, frame: &Frame, dims: &[i64]) -> Result<Vec<(f32, i64)>> {
        let narrow = |scales: &Vec<f64>| scales.iter().map(|&scale| scale as f32).collect();
        let scales = frame.get(self.scales).map_or_else(|| self.fixed_scales.clone(), narrow);
        let sizes = frame.get(self.sizes).map_or(&[][..], Vec::as_slice);
        ensure!(scales.is_empty() || sizes.is_empty(), "it has both scales and sizes");
        let count = scales.len() + sizes.len();
        ensure!(count == dims.len(), "{count} scales or sizes do not fit {} axes", dims.len());
        if sizes.is_empty() {
            let is_valid = scales.iter().all(|scale| scale.is_finite() && *scale > 0.0);
            ensure!(is_valid, "the scales {scales:?} are not all positive and finite");
            // The product is rounded to float32, as on the CPU provider, so that 0.7 of 10 is 7.
            let size = |scale: f32, dim: i64| if scale == 1.0 { dim } else { (scale * dim as f32) as i64 };
            return Ok(scales.iter().zip(dims).map(|(&scale, &dim)| (scale, size(scale, dim))).collect());
        }
        let is_valid = sizes.iter().zip(dims).all(|(&size, &dim)| size.signum() == dim.signum());
        ensure!(is_valid, "cannot resize {dims:?} to {sizes:?}");
        let scales =
            sizes.iter().zip(dims).map(|(&size, &dim)| if dim == 0 { 1.0 } else { size as f32 / dim as f32 });
        Ok(match self.policy.and_then(|policy| scales.clone().reduce(policy)) {
            Some(scale) => dims.iter().map(|&dim| (scale, (scale * dim as f32).round() as i64)).collect(),
            None => scales.zip(sizes.iter().copied()).collect(),
        })
    }

    /// The axes that change, in order.
    fn axes(&self, frame: &Frame, dims: &[i64]) -> Result<Vec<Axis>> {
        let listed = listed_axes(self.axes.as_ref(), dims.len())?;
        let targets = self.targets(frame, &listed.iter().map(|&axis| dims[axis]).collect_vec())?;
        let crop = frame.get(self.crop).map_or(&[][..], Vec::as_slice);
        let (starts, ends) = crop.split_at(crop.len() / 2);
        let fits = [2 * listed.len(), 2 * dims.len()].contains(&crop.len());
        ensure!(
            fits || self.transform != Transform::Crop,
            "the roi {crop:?} does not fit {} axes",
            listed.len()
        );
        let axis = |(order, (&index, (scale, to))): (usize, (&usize, (f32, i64)))| {
            let at = if starts.len() == listed.len() { order } else { index };
            let crop = if crop.is_empty() { (0.0, 1.0) } else { (starts[at] as f32, ends[at] as f32) };
            Axis { index, from: dims[index], to, scale, transform: self.transform, crop }
        };
        let axes = listed.iter().zip(targets).enumerate().map(axis);
        // The CPU provider leaves alone an axis of scale one, and a tensor that keeps its shape.
        let is_resized = axes.clone().any(|axis| axis.from != axis.to);
        let changes = |axis: &Axis| is_resized && (axis.scale != 1.0 || axis.from != axis.to);
        Ok(axes.filter(changes).sorted_by_key(|axis| axis.index).collect())
    }
}

fn resize(node: &mut Binder) -> Bound {
    let cubic = Filter::Cubic(node.attr_or("cubic_coeff_a", -0.75)?);
    let filter =
        node.choice("mode", &[("nearest", None), ("linear", Some(Filter::Linear)), ("cubic", Some(cubic))])?;
    let rounding =
        if node.version() < 11 { Rounding::ByDirection } else { node.choice("nearest_mode", ROUNDINGS)? };
    let antialias = node.attr_or("antialias", false)?;
    let exclude_outside = node.attr_or("exclude_outside", false)?;
    let geometry = Geometry::bind(node)?;
    let outside = node.attr_or("extrapolation_value", 0f32)?;
    let interpolable: Types = |dtype| NUMERIC(dtype) && dtype != DType::F64;
    let data = node.tensor(0, if filter.is_some() { interpolable } else { NATIVE })?;
    node.views(data, move |frame| {
        let x = &frame[data];
        let axes = geometry.axes(frame, x.shape())?;
        let mut dims = Shape::from_slice(x.shape());
        axes.iter().for_each(|axis| dims[axis.index] = axis.to);
        // This fails for a result that is too large, before any table is made for it.
        let blank = Array::full(&dims, x.dtype(), 0)?.contiguous()?;
        if blank.size() == 0 {
            return Ok(blank);
        }
        let mut resized = match filter {
            None => cheapest_first(&axes).try_fold(x.clone(), |x, axis| {
                x.pick(axis.index, axis.to, |at| axis.nearest(at, rounding))
            })?,
            Some(Filter::Linear) if !antialias && x.dtype().is_int() => interpolate_integers(x, &axes)?,
            Some(filter) => interpolate(x, &axes, filter, antialias, exclude_outside)?,
        };
        for axis in axes.iter().filter(|axis| axis.transform == Transform::Crop) {
            let inside = Tensor::vector(DType::Bool, (0..axis.to).map(|at| axis.is_inside(at)));
            resized = resized
                .keep_where(&Array::from_tensor(&inside)?.laid_along(axis.index, x.rank())?, outside)?;
        }
        Ok(resized)
    })
}

/// Shrinking comes before growing, so that there is less to work on; otherwise the last axis leads.
fn cheapest_first(axes: &[Axis]) -> impl Iterator<Item = &Axis> {
    axes.iter().rev().sorted_by_key(|axis| axis.to > axis.from)
}

fn interpolate(
    x: &Array,
    axes: &[Axis],
    filter: Filter,
    antialias: bool,
    exclude_outside: bool,
) -> Result<Array> {
    let dtype = x.dtype();
    let (least, most) = x.dtype().extremes();
    let mut x = x.cast(DType::F32)?;
    // Integers are rounded after each axis, so for them the order is the CPU provider's.
    let order = if dtype.is_int() { axes.iter().rev().collect_vec() } else { cheapest_first(axes).collect() };
    for axis in order.into_iter().filter(|axis| !antialias || axis.from != axis.to) {
        let taps = match (filter, antialias) {
            (_, true) => axis.filtered(filter, axis.scale.recip().max(1.0), exclude_outside)?,
            (Filter::Linear, _) => axis.neighbours(|x| x)?,
            (Filter::Cubic(_), _) => axis.filtered(filter, 1.0, exclude_outside)?,
        };
        x = x.resample(axis.index, &taps)?;
        if dtype.is_int() && antialias {
            x = x.add(0.5)?.floor()?.maximum(least)?.minimum(most)?;
        }
    }
    if dtype.is_int() && !antialias { x.maximum(least)?.minimum(most)? } else { x }.cast(dtype)
}

/// The result is truncated, so the last bit counts: this adds the corners in the CPU provider's order.
fn interpolate_integers(x: &Array, axes: &[Axis]) -> Result<Array> {
    // That has ten bits for a coordinate's fraction in channels-last images of bytes.
    let is_fixed_point = x.dtype().size() == 1 && x.rank() == 4 && axes.iter().any(|axis| axis.index == 1);
    let snap = |at: f32| if is_fixed_point { (at * 1024.0).floor() / 1024.0 } else { at };
    let mut corners = vec![(x.cast(DType::F32)?, Array::scalar(DType::F32, 1)?)];
    for axis in axes.iter().rev() {
        let taps = axis.neighbours(snap)?;
        let corner = |(tap, (x, weight)): (&Tap, &(Array, Array))| {
            anyhow::Ok((tap.read(x, axis.index)?, weight.mul(tap.weights_for(x, axis.index)?)?))
        };
        corners = taps.iter().cartesian_product(&corners).map(corner).try_collect()?;
    }
    let terms = corners.iter().map(|(x, weight)| x.mul(weight));
    terms.reduce(|sum, term| sum?.add(term?)).context("there is nothing to add")??.cast(x.dtype())
}
