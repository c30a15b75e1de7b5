//! What operations take besides arrays. Our own kernels take the same.

use anyhow::{Result, ensure};

use crate::ir::{DType, Number};
use crate::mlx::Array;
use crate::mlx::array::raw::{narrow, narrow_all};

/// How a window slides along one spatial axis.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Window {
    pub size: i64,
    pub stride: i64,
    pub dilation: i64,
    pub before: i64,
    pub after: i64,
}

impl Window {
    /// It leaves its axis as it is.
    pub const UNIT: Self = Self { size: 1, stride: 1, dilation: 1, before: 0, after: 0 };

    /// The distance from the first element to just past the last.
    pub fn extent(&self) -> i64 {
        (self.size - 1) * self.dilation + 1
    }

    pub(super) fn has_gaps(&self) -> bool {
        self.size > 1 && self.dilation > 1
    }

    /// How many windows fit on an axis of size `dim`.
    pub fn count(&self, dim: i64) -> Result<i64> {
        narrow_all(&[self.size, self.stride, self.dilation, self.before, self.after])?;
        let valid =
            self.size > 0 && self.stride > 0 && self.dilation > 0 && self.before >= 0 && self.after >= 0;
        ensure!(valid, "{self:?} is not a valid window");
        let padded = i64::from(narrow(dim + self.before + self.after)?);
        ensure!(
            padded >= self.extent(),
            "a window of {} does not fit an axis of {padded}, padding included",
            self.extent()
        );
        Ok((padded - self.extent()) / self.stride + 1)
    }
}

/// Weights whose bytes stand for entries in a table, with a scale for each block along a row.
#[derive(Clone)]
pub struct CodedMatrix {
    /// uint8, `[rows, columns / weights in a byte]`.
    pub bytes: Array,
    /// float32, `[256, weights in a byte]`.
    pub table: Array,
    /// float32, `[rows, blocks]`. The last block may be short.
    pub scales: Array,
    pub block: i64,
}

/// Which keys each query may see.
#[derive(Clone, Copy)]
pub enum Mask<'a> {
    None,
    /// The last query sees every key, and each earlier one sees one fewer.
    Causal,
    /// Booleans that keep a score, or floats that are added to it.
    Array(&'a Array),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Extreme {
    Largest,
    Smallest,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reduction {
    Sum,
    Mean,
    Product,
    Max,
    Min,
}

impl Reduction {
    /// The result for no elements.
    pub fn identity(self, dtype: DType) -> Number {
        match self {
            Self::Sum | Self::Mean => Number::Int(0),
            Self::Product => Number::Int(1),
            Self::Max => dtype.extremes().0,
            Self::Min => dtype.extremes().1,
        }
    }
}

/// Matrices whose element is `code * scale + bias`, with a scale and a bias for each group in a row.
/// All three arrays are row-major, as CUDA has no kernel for others.
pub struct QuantizedMatrix<'a> {
    /// uint32 `[.., rows, columns * bits / 32]`, with each word's first code in its low bits.
    pub words: &'a Array,
    /// `[.., rows, groups]`, for groups of 32, 64 or 128 columns.
    pub scales: &'a Array,
    pub biases: &'a Array,
    pub bits: i64,
}

/// 8-bit weights that [`Int8Panels::pack`] has laid out.
#[allow(dead_code, reason = "only Linux's CPU kernels read it")]
pub struct Int8Panels<'a> {
    pub panels: &'a Array,
    /// int32, one for all outputs or one for each. Those of unsigned weights are less by 128.
    pub zeros: Option<&'a Array>,
    /// The weights' own, `[outputs, window..., channels / groups]`.
    pub dims: &'a [i64],
    pub groups: i64,
}

/// Weights that have a scale for each block along a row, for a product that rounds its rows to 8 bits.
#[derive(Clone, Copy, Debug)]
pub struct BlockFormat {
    /// 4 or 8.
    pub bits: i64,
    /// A power of two from 16 up.
    pub size: i64,
    /// Without them, the zero point is the middle of the codes' range.
    pub has_biases: bool,
}

/// The functions of one operand that the CPU's fused kernel has.
#[derive(Clone, Copy)]
#[allow(dead_code, reason = "only Linux's CPU kernels read it")]
pub enum Unary {
    Abs,
    Atan,
    Ceil,
    Cos,
    Erf,
    Exp,
    Expm1,
    Floor,
    Log,
    Log1p,
    Neg,
    Not,
    Round,
    Rsqrt,
    Sigmoid,
    Sign,
    Sin,
    Sqrt,
    Square,
    Tanh,
    /// One that is computed an element at a time.
    Scalar(fn(f32) -> f32),
}

/// Likewise for two operands.
#[derive(Clone, Copy)]
pub enum Binary {
    Add,
    Sub,
    Mul,
    Div,
    Power,
    Maximum,
    Minimum,
    Equal,
    NotEqual,
    Less,
    LessEqual,
    Greater,
    GreaterEqual,
    And,
    Or,
}

/// What a recurrent layer steps through.
pub struct Sequences {
    /// What each input adds to the gates, as `[directions, steps, batch, gates * hidden]`.
    pub(in crate::mlx) projected: Array,
    /// Each state as `[directions, batch, hidden]`, the hidden one first.
    pub(in crate::mlx) initial: Vec<Array>,
    /// `[1, 1, batch, 1]`, checked to be from zero to the number of steps.
    pub(in crate::mlx) lengths: Option<Array>,
    /// For each direction, whether it runs backward.
    pub(in crate::mlx) backward: &'static [bool],
}

impl Sequences {
    pub fn new(
        projected: Array,
        initial: Vec<Array>,
        lengths: Option<&Array>,
        backward: &'static [bool],
    ) -> Result<Self> {
        let [directions, steps, batch, _] = projected.dims()?;
        let fits = |state: &Array| state.rank() == 3 && state.shape()[..2] == [directions, batch];
        ensure!(
            !initial.is_empty() && initial.iter().all(fits) && backward.len() as i64 == directions,
            "the initial states do not fit {projected}"
        );
        let lengths = match lengths {
            Some(lengths) => {
                Some(lengths.within(0..=steps, "entry of sequence_lens")?.reshape(&[1, 1, batch, 1])?)
            }
            None => None,
        };
        Ok(Self { projected, initial, lengths, backward })
    }
}

/// ONNX's cells, with their default activations and their order of gates.
#[derive(Clone)]
pub enum Cell {
    Rnn,
    Gru,
    /// The reset applies after the product and its `bias`, which is `[directions, 1, gates * hidden]`.
    GruResetLast {
        bias: Array,
    },
    Lstm,
}

pub struct RecurrentLayer {
    pub sequences: Sequences,
    pub cell: Cell,
    /// They multiply the hidden state, and are `[directions, hidden, gates * hidden]`.
    pub weights: Array,
}

/// What a recurrent layer may add to its plain cell. Only the CPU has a kernel for these.
#[derive(Clone, Copy, Default)]
#[allow(dead_code, reason = "only Linux's CPU kernels read it all")]
pub struct CellExtras<'a> {
    /// A bound on what each gate is given.
    pub clip: Option<f32>,
    /// With these, each direction's hidden states are quantized together for their product, and they scale
    /// its columns. They broadcast to `[directions, 1, gates * hidden]`.
    pub weight_scales: Option<&'a Array>,
}

/// Decision trees as tables.
pub struct DecisionTrees<'a> {
    /// For each node its feature, its test and its two children, as int32. A leaf is its own child.
    pub links: &'a Array,
    pub thresholds: &'a Array,
    pub roots: &'a Array,
    /// The most branches that a sample passes.
    pub depth: usize,
}

/// How a feature compares with a threshold. A test is the set of outcomes that lead to the first child.
impl DecisionTrees<'_> {
    pub const LESS: i64 = 1;
    pub const EQUAL: i64 = 2;
    pub const GREATER: i64 = 4;
    pub const MISSING: i64 = 8;
}
