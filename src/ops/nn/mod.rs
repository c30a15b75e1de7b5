//! The layers of neural networks.

pub mod activation;
pub mod causal_conv;
pub mod channel_norm;
pub mod conv;
pub mod deform_conv;
pub mod loss;
pub mod named_activation;
pub mod norm;
pub mod pool;
pub mod rms_norm;
pub mod rnn;
pub mod state_window;
pub mod window;
