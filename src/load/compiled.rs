//! A partition as ONNX Runtime holds it, and its runs as the caller's thread sees them.

use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::Instant;

use anyhow::{Context as _, Result};

use super::loader::{Loaded, Loader};
use super::session_weights::Unweighted;
use crate::ir::Graph;
use crate::mlx::{self, Owned, counters};
use crate::ort::Context;
use crate::run::{self, Forecast, Spent, Weights};

pub struct CompiledPartition {
    loader: Arc<Loader>,
    number: usize,
    loaded: OnceLock<Owned<Loaded>>,
    /// What the first run loads, if the weights come with it.
    unweighted: Option<Unweighted>,
    /// One partition's runs queue here, where interleaving them would only add up their memory.
    forecast: Mutex<Forecast>,
}

impl CompiledPartition {
    /// Call it within [`Loader::loading`].
    pub fn new(loader: &Arc<Loader>, graph: Graph, number: usize, weights: &mut Weights) -> Result<Self> {
        let mut loaded = OnceLock::new();
        let mut unweighted = None;
        if loader.config.has_session_weights {
            unweighted = Some(Unweighted::new(graph)?);
        } else {
            loaded = loader.load(graph, number, weights)?.into();
        }
        Ok(Self { loader: Arc::clone(loader), number, loaded, unweighted, forecast: Mutex::default() })
    }

    fn loaded(&self, context: &Context) -> Result<&Owned<Loaded>> {
        if let Some(loaded) = self.loaded.get() {
            return Ok(loaded);
        }
        let load = |graph| self.loader.loading(|weights| self.loader.load(graph, self.number, weights));
        let loaded =
            self.unweighted.as_ref().context("the partition has no graph")?.with_weights(context, load)?;
        Ok(self.loaded.get_or_init(|| loaded))
    }

    pub fn run(&self, context: &Context) -> Result<()> {
        mlx::ensure_usable()?;
        let mut forecast = self.forecast.lock().unwrap_or_else(PoisonError::into_inner);
        let loaded = self.loaded(context)?;
        let run = || {
            let start = Instant::now();
            let Loaded { program, observer, buffer_cache } = loaded.get();
            let outcome = observer
                .run(program, context, |log| buffer_cache.measure(|| run::run(program, context, log)));
            mlx::take_warnings().iter().for_each(|warning| context.warn(warning));
            outcome.map(|()| Spent { time: start.elapsed(), bytes: counters::allocated_bytes() })
        };
        let on_mlx = |urgency| mlx::on_owner_with(urgency, self.loader.device, run);
        forecast.admit(self.loader.session, || context.input_bytes(), on_mlx)
    }
}
