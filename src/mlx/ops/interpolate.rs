//! Reading images at computed coordinates.

use anyhow::{Context, Result, bail, ensure};

use crate::ir::shape::{self, Span};
use crate::ir::{DType, Shape};
use crate::mlx::backend::cpu;
use crate::mlx::ops::scatter::combine;
use crate::mlx::{Array, Cost, IndexTuples, Pieces, Reduction};

/// The most pixels that one call reads, which bounds its index arrays.
const MOST_READS: usize = 1 << 30;

/// What each point reads along one axis of an image. The first axis of the arrays lists the terms,
/// and the others broadcast to the points.
pub struct Taps {
    /// Whole numbers, of any type. Those outside the image read zero.
    pub at: Array,
    pub weights: Option<Array>,
}

/// A batch of images with a row of channels for each pixel, and a row of zeros after each image.
pub struct Pixels {
    rows: Array,
    images: i64,
    sides: Shape,
}

impl Pixels {
    /// `images` has a batch axis, a channel axis and then its sides.
    pub fn new(images: &Array) -> Result<Self> {
        let &[count, channels, ref sides @ ..] = images.shape() else {
            bail!("expected a batch of images, got {images}");
        };
        let area = shape::element_count(sides)? as i64;
        let pixels = images.move_axis(1, -1)?.reshape(&[count, area, channels])?;
        // One copy both moves the channels and adds the zeros.
        let zeros = Array::full(&[count, 1, channels], images.dtype(), 0)?;
        let rows = Array::joined(&[&pixels, &zeros], 1)?.reshape(&[count * (area + 1), channels])?;
        Ok(Self { rows, images: count, sides: sides.into() })
    }

    /// Reduces, for each point, the weighted pixels at every combination of its taps, which are one
    /// for each side. `image` has the rank of the points. The result adds a last axis of channels.
    pub fn sample(&self, image: &Array, taps: &[Taps], reduction: Reduction) -> Result<Array> {
        self.sample_unguarded(
            &image.within(0..=self.images - 1, "image index")?.cast(DType::I32)?,
            taps,
            reduction,
        )
    }

    /// The sums of [`Self::sample`] for points whose leading axes list the images, as `dims` does.
    pub fn sample_in_order(&self, dims: &[i64], taps: &[Taps]) -> Result<Array> {
        self.sample_unguarded(&Array::table(self.images, |image| image)?.reshape(dims)?, taps, Reduction::Sum)
    }

    fn sample_unguarded(&self, image: &Array, taps: &[Taps], reduction: Reduction) -> Result<Array> {
        ensure!(
            taps.len() == self.sides.len(),
            "{} coordinates do not fit sides of {:?}",
            taps.len(),
            self.sides
        );
        // Each side gets a leading axis of its own for its terms.
        let spread = |x: &Array, side: usize| {
            let mut terms = vec![1; taps.len()];
            terms[side] = x.dim(0)?;
            x.reshape(&[&terms, &x.shape()[1..]].concat())
        };
        let mut index = image.clone();
        let mut inside = None::<Array>;
        let mut weights = None::<Array>;
        for (side, (tap, &len)) in taps.iter().zip(&self.sides).enumerate() {
            let at = spread(&tap.at, side)?;
            let fits = at.greater_equal(0)?.and(at.less(len)?)?;
            index = index.mul(len)?.add(at.keep_where(&fits, 0)?.cast(DType::I32)?)?;
            inside = Some(inside.map_or(Ok(fits.clone()), |inside| inside.and(&fits))?);
            if let Some(own) = &tap.weights {
                let own = spread(own, side)?;
                weights = Some(weights.map_or(Ok(own.clone()), |weights| weights.mul(&own))?);
            }
        }
        // Each earlier image has added a row.
        let index = index
            .add(image)?
            .keep_where(&inside.context("the images have no sides")?, self.rows.dim(0)? - 1)?;
        ensure!(index.size() <= MOST_READS, "sampling would read {} pixels", index.size());
        let by_term = |x: &Array| {
            let (terms, points) = x.shape().split_at(taps.len());
            x.reshape(&[&[terms.iter().product()], points].concat())
        };
        self.reduce_rows(&by_term(&index)?, weights.as_ref().map(by_term).transpose()?, reduction)
    }

    fn reduce_rows(&self, index: &Array, weights: Option<Array>, reduction: Reduction) -> Result<Array> {
        if let Some(fast) = cpu::sample(&self.rows, index, weights.as_ref(), reduction)? {
            return Ok(fast);
        }
        let dims = [&index.shape()[1..], &[self.rows.dim(1)?]].concat();
        let terms = index.dim(0)?;
        let part = |span: Span| {
            let mut read =
                self.rows.gather(&IndexTuples::trusted(index.slice_axis(0, span)?, self.rows.dim(0)?))?;
            if let Some(weights) = &weights {
                read = read.mul(weights.slice_axis(0, span)?.unsqueeze(-1)?)?;
            }
            read.reduce(reduction, &[0], false)
        };
        let term_bytes = shape::element_count(&dims)? * self.rows.dtype().size();
        let mut pieces = Pieces::begin();
        let mut total = None;
        for span in Pieces::spans(terms, Cost::scratch(2 * term_bytes)) {
            total = Some(match total {
                Some(so_far) => {
                    pieces.settle(&[], &[&so_far])?;
                    combine(&so_far, &part(span)?, reduction)?
                }
                None => part(span)?,
            });
        }
        total.map_or_else(|| Array::full(&dims, self.rows.dtype(), 0), Ok)
    }
}
