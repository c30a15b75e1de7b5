//! Safe MLX. Knows no ONNX.
//!
//! Every MLX call happens on one thread (see [`on_owner`]), which is why [`Array`] is not `Send`.
//! MLX kills the process on several ordinary bad inputs, so the guards against those live here,
//! once for all operators. What depends on the device is in `backend`.

#[macro_use]
mod array;

mod backend;
mod compile;
mod io;
mod ops;
mod runtime;

pub use array::{Array, IntoArray};
pub use backend::device::{Backend, Device};
pub use backend::imitation::imitated_gpu;
pub use backend::startup::where_wiring_is_ignored;
pub(crate) use compile::formula::formula;
pub use compile::formula::fused;
pub use compile::graph::CompiledGraph;
pub use io::borrow::CallerMemory;
pub use io::kv_cache::{CacheUsage, Patch};
pub use io::transfer::Memory;
pub use ops::attention::LOWEST_MASK;
pub use ops::gather::IndexTuples;
pub use ops::indices::Indices;
pub use ops::int8::Offset;
pub use ops::interpolate::{Pixels, Taps};
pub use ops::minifloat_matrix::{MinifloatFormat, MinifloatMatrix};
pub use ops::moments::Moments;
pub use ops::parameters::{BlockFormat, CodedMatrix, Int8Panels};
pub use ops::parameters::{Cell, Mask, QuantizedMatrix, RecurrentLayer, Reduction, Sequences, Window};
pub use ops::parameters::{CellExtras, DecisionTrees, Extreme};
pub use ops::random::Generator;
pub use ops::resample::Tap;
pub use runtime::capture::Capture;
pub use runtime::eval::{Ticket, eval, eval_async, synchronize, without_evaluating};
pub use runtime::on_cpu::computed_on_cpu;
pub use runtime::pieces::{Cost, Pieces};
pub use runtime::state::{recording, take_warnings};
pub use runtime::thread::{Owned, backend, ensure_started, ensure_usable, on_owner, on_owner_with};
pub use runtime::work::{Check, Effort, Work};
pub use runtime::{counters, events, memory, scheduler};
