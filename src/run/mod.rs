//! Loading a bound graph and running it. All but the wait for admission happens on MLX's thread.

mod admission;
mod executor;
mod forecast;
mod invoke;
mod io;
mod log;
mod measure;
mod pacer;
mod program;
mod segments;
mod slot;
mod step;
mod weights;

pub use forecast::{Forecast, Spent};
pub use invoke::{input_shapes, run};
pub use log::RunLog;
pub use measure::measure;
pub use program::Program;
pub use step::NodeName;
pub use weights::Weights;
