//! Loading a bound graph and running it. Everything here happens on MLX's thread.

mod executor;
mod io;
mod measure;
mod pacer;
mod program;
mod segments;
mod step;
mod weights;

pub use io::{input_shapes, run};
pub use measure::{measure, observe};
pub use program::Program;
pub use weights::Weights;
