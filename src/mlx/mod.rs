//! Safe MLX. Knows no ONNX.
//!
//! Every MLX call happens on one thread (see [`on_owner`]), which is why [`Array`] is not `Send`.
//! MLX kills the process on several ordinary bad inputs, so the guards against those live here,
//! once for all operators, and so does every choice that depends on the device.

#[macro_use]
mod array;

mod backend;
mod cache;
mod capture;
mod conv;
mod cpu;
mod dense;
mod elementwise;
mod error;
mod evaluate;
mod formula;
mod fourier;
mod fuse;
mod fusion_limits;
mod guard;
mod index;
mod integer;
mod layout;
mod matmul;
pub mod memory;
mod narrow;
mod nn;
mod owner;
mod pick;
mod quantized;
mod random;
mod rank;
mod reduce;
mod replay;
mod sample;
mod scatter;
mod search;
mod spread;
pub mod tally;
mod transfer;
mod turns;

pub use array::{Array, IntoArray};
pub use backend::device::{Backend, Device};
pub use backend::imitation::imitated_gpu;
pub use backend::startup::{backend, ensure_started, where_wiring_is_ignored};
use backend::{device, quirks};
pub use cache::Patch;
pub use capture::Capture;
pub use conv::Window;
pub use evaluate::{Ticket, eval, eval_async, synchronize, without_evaluating};
pub(crate) use formula::formula;
pub use fuse::fused;
pub use guard::{Check, take_checks};
pub use index::Positions;
pub use integer::Offset;
pub use nn::Mask;
pub use owner::{Owned, ensure_usable, on_owner};
pub use quantized::Quantized;
pub use random::Generator;
pub use rank::Extreme;
pub use reduce::Reduction;
pub use replay::{Trace, take_effects};
pub use sample::{Pixels, Taps};
pub use transfer::{Loans, Memory};
pub use turns::{step_aside, turn_is_over};
