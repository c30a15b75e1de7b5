//! Safe MLX. Knows no ONNX.
//!
//! Every MLX call happens on one thread (see [`on_owner`]), which is why [`Array`] is not `Send`.
//! MLX kills the process on several ordinary bad inputs, so the guards against those live here,
//! once for all operators, and so does every choice that depends on the device.

#[macro_use]
mod array;

mod backend;
mod compile;
mod io;
mod ops;
mod runtime;

pub use array::guard::{Check, take_checks};
pub use array::{Array, IntoArray};
pub use backend::device::{Backend, Device};
pub use backend::imitation::imitated_gpu;
pub use backend::startup::{backend, ensure_started, where_wiring_is_ignored};
pub(crate) use compile::formula::formula;
pub use compile::formula::fused;
pub use compile::graph::{Trace, take_effects};
pub use io::kv_cache::Patch;
pub use io::transfer::{Loans, Memory};
pub use ops::attention::Mask;
pub use ops::conv::Window;
pub use ops::gather::Positions;
pub use ops::int8::Offset;
pub use ops::interpolate::{Pixels, Taps};
pub use ops::quantized::Quantized;
pub use ops::random::Generator;
pub use ops::reduce::Reduction;
pub use ops::sort::Extreme;
pub use runtime::capture::Capture;
pub use runtime::eval::{Ticket, eval, eval_async, synchronize, without_evaluating};
pub use runtime::scheduler::{step_aside, turn_is_over};
pub use runtime::thread::{Owned, ensure_usable, on_owner};
pub use runtime::{counters, memory};
