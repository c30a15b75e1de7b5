//! ONNX Runtime's plugin ABI, made safe. Knows no MLX.

#[macro_use]
mod api;

mod container;
mod context;
mod ep;
mod factory;
mod import;
mod initializer;

use anyhow::Result;
pub use api::Logger;
pub use container::Contained;
pub use context::{Context, Input};
pub use factory::{create_factory, release_factory};
pub use ort_sys::OrtErrorCode as Code;

use crate::ir::Graph;

/// An error with the status code that the host will see.
pub struct Failure(pub Code, pub anyhow::Error);

// Not `ORT_EP_FAIL`: on that, Python moves the session to the CPU provider for good.
impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Self(Code::ORT_FAIL, error)
    }
}

#[derive(Clone, Copy)]
pub struct Gpu {
    /// The vendor's PCI number.
    pub vendor_id: u32,
    pub vendor: &'static std::ffi::CStr,
    /// Whether the provider gives that vendor as its own.
    pub is_ours: bool,
}

/// What the provider runs on.
pub struct Hardware {
    pub gpu: Option<Gpu>,
    pub metadata: Vec<(&'static str, String)>,
}

/// A graph whose nodes the provider may claim. Its constants can be read only during the call.
pub struct Offer {
    pub graph: Graph,
    /// For each node, whether a provider has it already.
    pub taken: Vec<bool>,
    /// For a branch or loop body, a graph of just the node that it belongs to.
    pub parent: Option<Graph>,
}

/// One session's execution provider.
pub trait Provider: Sized + Sync {
    const NAME: &'static std::ffi::CStr;

    /// A compiled partition.
    type Partition: Send + Sync;

    fn hardware() -> Result<Hardware>;

    /// `config` is the session's, provider options included.
    fn new(config: &[(String, String)], logger: &Logger) -> Result<Self, Failure>;

    /// Groups of node indices, each to be fused.
    fn claim(&self, offer: Offer) -> Result<Vec<Vec<usize>>>;

    /// Whether the host is to keep the weights, and pass them with each run.
    fn takes_weights_as_inputs(&self) -> bool;
    /// Compiles each of the graphs. Their constants can be read only during the call.
    fn compile(&self, graphs: Vec<Graph>) -> Result<Vec<Self::Partition>>;

    fn run(partition: &Self::Partition, context: &Context) -> Result<()>;
}
