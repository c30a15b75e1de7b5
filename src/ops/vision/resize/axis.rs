//! Which inputs each output of a resized axis reads, and with what weights.
//!
//! Coordinates are float32, as in the CPU provider, so that the same pixel wins a near tie.

use crate::mlx::Tap;
use crate::ops::prelude::*;

#[derive(Clone, Copy, PartialEq)]
pub enum Transform {
    HalfPixel,
    HalfPixelSymmetric,
    PytorchHalfPixel,
    AlignCorners,
    Asymmetric,
    TfHalfPixel,
    Crop,
}

#[derive(Clone, Copy)]
pub enum Rounding {
    HalfDown,
    HalfUp,
    Floor,
    Ceil,
    /// Opsets before 11 round up when shrinking, and down when growing.
    ByDirection,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Filter {
    Linear,
    /// The number is Keys' coefficient.
    Cubic(f32),
}

impl Filter {
    fn radius(self) -> f32 {
        if self == Self::Linear { 1.0 } else { 2.0 }
    }

    fn weight(self, distance: f32) -> f32 {
        let x = distance.abs();
        match self {
            _ if x >= self.radius() => 0.0,
            Self::Linear => 1.0 - x,
            Self::Cubic(a) if x < 1.0 => ((a + 2.0) * x - (a + 3.0)) * x * x + 1.0,
            Self::Cubic(a) => (((x - 5.0) * x + 8.0) * x - 4.0) * a,
        }
    }
}

/// A coordinate this close to a half counts as one.
const TIE: f32 = 1e-6;

/// The most weights that the host works out for one axis.
const MOST_WEIGHTS: f64 = (1 << 27) as f64;

#[derive(Clone, Copy)]
pub struct Axis {
    pub index: usize,
    pub from: i64,
    pub to: i64,
    pub scale: f32,
    pub transform: Transform,
    /// The start and end of the crop, as fractions of the axis.
    pub crop: (f32, f32),
}

impl Axis {
    /// Where an output lies among the inputs.
    pub fn coordinate(&self, output: i64) -> f32 {
        let x = output as f32;
        let from = self.from as f32;
        let to = self.to as f32;
        let scale = self.scale;
        let (start, end) = self.crop;
        match self.transform {
            Transform::Crop if self.to == 1 => 0.5 * (start + end) * (from - 1.0),
            Transform::Crop => start * (from - 1.0) + x * (end - start) * (from - 1.0) / (to - 1.0),
            Transform::PytorchHalfPixel | Transform::AlignCorners if self.to == 1 => 0.0,
            Transform::HalfPixel | Transform::PytorchHalfPixel => (x + 0.5) / scale - 0.5,
            Transform::HalfPixelSymmetric => {
                let offset = from / 2.0 * (1.0 - to / (scale * from));
                (f64::from(offset) + (f64::from(x) + 0.5) / f64::from(scale) - 0.5) as f32
            }
            Transform::AlignCorners => x * (from - 1.0) / (to - 1.0),
            Transform::Asymmetric => x / scale,
            Transform::TfHalfPixel => (x + 0.5) / scale,
        }
    }

    pub fn is_inside(&self, output: i64) -> bool {
        (0.0..=(self.from - 1) as f32).contains(&self.coordinate(output))
    }

    pub fn nearest(&self, output: i64, rounding: Rounding) -> i64 {
        let x = self.coordinate(output);
        let is_tie = (x - x.floor() - 0.5).abs() <= TIE;
        let rounded = match rounding {
            Rounding::HalfDown | Rounding::HalfUp if !is_tie => x.round(),
            Rounding::HalfUp | Rounding::Ceil => x.ceil(),
            Rounding::ByDirection if self.scale < 1.0 => x.ceil(),
            Rounding::HalfDown | Rounding::Floor | Rounding::ByDirection => x.floor(),
        };
        (rounded as i64).clamp(0, self.from - 1)
    }

    /// The two neighbours of each coordinate, once `snap` has rounded it.
    pub fn neighbours(&self, snap: impl Fn(f32) -> f32) -> Result<Vec<Tap>> {
        self.tabulate(2, |output, terms| {
            let x = snap(self.coordinate(output).clamp(0.0, (self.from - 1) as f32));
            let low = (x as i64).min(self.from - 1);
            let high = (low + 1).min(self.from - 1);
            let weight = |other: i64| if low == high { 0.5 } else { (x - other as f32).abs() };
            terms.extend([(low, weight(high)), (high, weight(low))]);
        })
    }

    /// `filter` around each coordinate, stretched by `stretch`. What falls past an edge reads the
    /// edge, or is left out.
    pub fn filtered(&self, filter: Filter, stretch: f32, exclude_outside: bool) -> Result<Vec<Tap>> {
        let radius = filter.radius() * stretch;
        let count = (2.0 * radius).ceil() as i64;
        self.tabulate(count, |output, terms| {
            let x = self.coordinate(output).clamp(-radius, self.from as f32 + radius);
            let first = (f64::from(x) - f64::from(radius)).floor() as i64 + 1;
            terms.extend((first..first + count).map(|at| {
                let source = at.clamp(0, self.from - 1);
                let is_dropped = exclude_outside && source != at;
                (source, if is_dropped { 0.0 } else { filter.weight((at as f32 - x) / stretch) })
            }));
            let total: f32 = terms.iter().map(|term| term.1).sum();
            if total != 0.0 {
                terms.iter_mut().for_each(|term| term.1 /= total);
            }
        })
    }

    /// `terms` lists `count` sources and weights for an output.
    fn tabulate(&self, count: i64, terms: impl Fn(i64, &mut Vec<(i64, f32)>)) -> Result<Vec<Tap>> {
        ensure!(
            count as f64 * self.to as f64 <= MOST_WEIGHTS,
            "axis {} is too long to interpolate",
            self.index
        );
        let mut taps = vec![Tap::default(); count as usize];
        let mut row = Vec::new();
        for output in 0..self.to {
            terms(output, &mut row);
            for (tap, (source, weight)) in taps.iter_mut().zip(row.drain(..)) {
                tap.sources.push(source);
                tap.weights.push(weight);
            }
        }
        Ok(taps)
    }
}
