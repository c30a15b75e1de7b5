//! Products and convolutions with float32 or float16 weights in panels.

use anyhow::Result;
use rten_simd::SimdOp;

use super::depthwise::DepthwiseTile;
use super::packing::{Outputs, Unpacked};
use super::patches::{Axis, Patches};
use super::register_tile::FloatTile;
use super::tiling::Tiling;
use super::winograd;
use crate::ir::shape::Span;
use crate::ir::{DType, shape};
use crate::mlx::array::recipe::Recipe;
use crate::mlx::backend::cpu::linux::copy::dense_elements;
use crate::mlx::backend::cpu::linux::formula::{self, Ending, TILE_ROWS, TILE_WIDTH};
use crate::mlx::backend::cpu::linux::{fit_float32, reserve, reserve_copy};
use crate::mlx::backend::cpu::primitive::{Buffer, Input, Output, Plain};
use crate::mlx::runtime::counters;
use crate::mlx::{Array, Window};

/// Whether weights in `groups` are taken as a window for each output. If several outputs share a channel,
/// it is repeated for them.
fn is_depthwise(dims: &[i64], groups: i64) -> bool {
    groups > 1 && dims[dims.len() - 1] == 1 && dims[0] / groups < TILE_WIDTH as i64 / 2
}

fn outputs_of(dims: &[i64], groups: i64) -> Outputs {
    Outputs::new(dims[0], if is_depthwise(dims, groups) { 1 } else { groups })
}

/// `[outputs, window..., channels / groups]` as `[panels, depth, TILE_WIDTH]`.
pub fn pack(weights: &Array, groups: i64) -> Option<Result<Array>> {
    fn kernel<T: Plain>(outputs: Outputs, weights: &Input, panels: Output) {
        let weights = Unpacked::<T>::of(weights);
        outputs.fill_panels(panels.elements(), |outputs, panel| weights.copy(outputs, panel, |row| row));
    }
    let dtype = weights.dtype();
    let kernel = match dtype {
        DType::F32 => kernel::<f32>,
        DType::F16 => kernel::<u16>,
        _ => return None,
    };
    let outputs = outputs_of(weights.shape(), groups);
    let dims =
        [outputs.panels(), weights.size() / weights.shape()[0] as usize, TILE_WIDTH].map(|dim| dim as i64);
    Some(Array::on_cpu_strided(&[weights], &dims, dtype, Buffer::Fresh, move |inputs, panels| {
        kernel(outputs, &inputs[0], panels)
    }))
}

/// Weights that exist only in panels. Whatever else needs them unpacks them.
struct Packed {
    panels: Array,
    outputs: Outputs,
}

impl Recipe for Packed {
    fn build(self: Box<Self>, dims: &[i64], _: DType) -> Result<Array> {
        counters::uncounted(|| {
            let by_group = [self.outputs.groups as i64, -1, self.panels.dim(1)?];
            let padded = self.panels.matrix_transpose()?.reshape(&by_group)?;
            padded.slice_axis(1, Span::new(0, self.outputs.in_group as i64))?.reshape(dims)?.behind_a_view()
        })
    }
}

/// The weights of shape `dims` that [`pack`] made `panels` of.
pub fn packed(panels: &Array, dims: &[i64], groups: i64) -> Option<Result<Array>> {
    let recipe = Packed { panels: panels.clone(), outputs: outputs_of(dims, groups) };
    Some(Array::deferred_view(dims, panels.dtype(), recipe))
}

pub fn panels_of(weights: &Array) -> Option<Array> {
    weights.with_recipe(|packed: &Packed| packed.panels.clone())
}

struct Convolution {
    axes: Vec<Axis>,
    rows: usize,
    outputs: Outputs,
    is_depthwise: bool,
    has_half_weights: bool,
}

impl Convolution {
    fn run(&self, inputs: &[Input], ending: &Ending) {
        let &Self { ref axes, rows, outputs, has_half_weights, .. } = self;
        let x = dense_elements::<f32>(&inputs[0]);
        let channels = inputs[0].dims[inputs[0].dims.len() - 1] as usize;
        let panels = inputs[1].elements::<u8>();
        let panel_bytes = panels.len() / outputs.panels();
        let tiling = Tiling { rows, depth: inputs[1].dims[1] as usize, outputs };
        if self.is_depthwise {
            let patches = Patches::in_place(&x, axes, [channels, channels], 0.0);
            let (weights, _) = inputs[1].elements().as_chunks();
            return tiling.run(
                ending,
                |rows, block, _| patches.read(block, 0, rows),
                |rows, tile, sums| {
                    let weights = &weights[tile.panel * tiling.depth..][..tiling.depth];
                    let starts = patches.starts(rows, tile.place_in_block());
                    // SAFETY: the patches are whole pixels, with a channel for each output.
                    unsafe { DepthwiseTile::new(starts, tile, weights, sums) }.dispatch();
                },
            );
        }
        if !has_half_weights && winograd::convolve(&x, axes, channels, panels, tiling, ending) {
            return;
        }
        let patches = Patches::new(&x, axes, [channels, channels / outputs.groups], 0.0);
        tiling.run(
            ending,
            |rows, block, group| patches.read(block, group, rows),
            |rows, tile, sums| {
                let factors = patches.factors(rows, tile, &panels[tile.panel * panel_bytes..][..panel_bytes]);
                FloatTile { factors, has_half_weights, sums }.dispatch();
            },
        );
    }

    /// The sums in float32, of shape `dims`.
    fn defer(self, x: &Array, panels: &Array, dims: &[i64]) -> Result<Array> {
        reserve_copy(x)?;
        if !self.axes.is_empty() {
            // One thread's patches, or their starts.
            reserve(2 * self.rows.min(TILE_ROWS) * panels.dim(1)? as usize)?;
        }
        formula::product(&[&x.widen()?, panels], dims, DType::F32, move |inputs, ending| {
            self.run(inputs, ending)
        })
    }
}

/// `x` times the transpose of a matrix of `outputs` rows, in float32.
pub fn product(x: &Array, panels: &Array, outputs: i64) -> Result<Array> {
    let product = Convolution {
        axes: Vec::new(),
        rows: x.size() / x.dim(-1)? as usize,
        outputs: Outputs::new(outputs, 1),
        is_depthwise: false,
        has_half_weights: panels.dtype() == DType::F16,
    };
    product.defer(x, panels, &x.shape_with(x.rank() - 1, outputs))
}

pub fn takes(x: &Array, weights: &Array) -> bool {
    fit_float32([x, weights])
}

pub fn conv(x: &Array, weights: &Array, windows: &[Window], dims: &[i64]) -> Option<Result<Array>> {
    let convolve = || {
        let groups = x.dim(-1)? / weights.dim(-1)?;
        let is_depthwise = is_depthwise(weights.shape(), groups);
        let mut panels = match panels_of(weights) {
            Some(panels) => panels,
            None => pack(&weights.widen()?, groups).expect("they are float32")?,
        };
        let mut input = x.clone();
        if is_depthwise {
            panels = panels.widen()?;
            let repeats = weights.dim(0)? / groups;
            if repeats > 1 {
                input = x.unsqueeze(-1)?.broadcast_to(&[x.shape(), &[repeats]].concat())?.flatten_from(-2)?;
            }
        }
        let convolution = Convolution {
            axes: Axis::all(x, windows, dims),
            rows: shape::element_count(&dims[..dims.len() - 1])?,
            outputs: outputs_of(weights.shape(), groups),
            is_depthwise,
            has_half_weights: panels.dtype() == DType::F16,
        };
        convolution.defer(&input, &panels, dims)?.cast(x.dtype())
    };
    takes(x, weights).then(convolve)
}
