//! ONNX Runtime's callbacks, wired to the rest: bind, partition, rewrite, bind again, plan and run.

use std::ffi::CStr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context as _, Result, anyhow};

use crate::bind::Rules;
use crate::config::Config;
use crate::ir::Graph;
use crate::mlx::memory::Limit;
use crate::mlx::{self, Backend, Device, Owned, events};
use crate::ort::{Code, Context, Failure, Gpu, Hardware, Logger, Offer, Provider};
use crate::report::gpu_capture::CaptureRequest;
use crate::report::observer::Observer;
use crate::report::{explain, log};
use crate::run::{Program, Weights};
use crate::trace::Trace;
use crate::{budget, ops, partition, rewrite, run};

// Policies favour a provider of the GPU's own vendor, and then go by name, which would put Core ML first.
const APPLE: Gpu = Gpu { vendor_id: 0x106b, vendor: c"Apple", is_ours: true };
const NVIDIA: Gpu = Gpu { vendor_id: 0x10de, vendor: c"NVIDIA", is_ours: false };

const CONTEXT_OPTION: &str = "ep.context_enable";

pub struct Mlx {
    config: Config,
    device: Device,
    trace: Option<Trace>,
    capture: Option<CaptureRequest>,
    /// How many partitions have been compiled.
    partitions: AtomicUsize,
}

pub struct CompiledPartition {
    device: Device,
    loaded: Owned<Loaded>,
    /// One partition's runs queue, where interleaving them would only add up their memory.
    running: Mutex<()>,
}

struct Loaded {
    program: Program,
    observer: Observer,
    /// Last, so that it trims the buffer cache after the weights have gone into it.
    buffer_cache: budget::BufferCacheShare,
}

impl Mlx {
    fn rules<'a>(&self, exclude: &'a [String]) -> Rules<'a> {
        Rules { find: ops::find, device: self.device, exclude }
    }

    fn flush_trace(&self) -> Result<()> {
        self.trace.iter().try_for_each(Trace::flush).context("cannot write the trace")
    }

    /// Why each node cannot be ours, if it cannot.
    fn refusals(&self, graph: &Graph) -> Vec<Option<anyhow::Error>> {
        self.rules(&self.config.exclude).bind_each(graph).map(Result::err).collect()
    }
}

impl Provider for Mlx {
    const NAME: &'static CStr = c"MLXExecutionProvider";

    type Partition = CompiledPartition;

    fn hardware() -> Result<Hardware> {
        let backend = mlx::backend()?;
        let gpu = match backend {
            Backend::Metal => Some(APPLE),
            Backend::Cuda => Some(NVIDIA),
            Backend::Cpu => None,
        };
        Ok(Hardware { gpu, metadata: vec![("backend", backend.to_string())] })
    }

    fn new(session: &[(String, String)], logger: &Logger) -> Result<Self, Failure> {
        let invalid = |error| Failure(Code::ORT_INVALID_ARGUMENT, error);
        let config = Config::new(session, |name| std::env::var_os(name)).map_err(invalid)?;
        if session.iter().any(|(key, value)| key == CONTEXT_OPTION && value == "1") {
            return Err(invalid(anyhow!(
                "{CONTEXT_OPTION} is set, but MLX builds its graphs in each run, and has no compiled model to \
                 save; leave it unset, and load the original model"
            )));
        }
        mlx::ensure_started()?;
        let backend = mlx::backend()?;
        let device = match (config.device, backend) {
            (Some(Device::Gpu), Backend::Cpu) => {
                return Err(invalid(anyhow!(
                    "device is gpu, but MLX has no GPU here; use auto, cpu or cpu_as_gpu"
                )));
            }
            (Some(Device::CpuAs(_)), _) => Device::CpuAs(mlx::imitated_gpu().map_err(invalid)?),
            (Some(device), _) => device,
            (None, Backend::Cpu) => Device::Cpu,
            (None, _) => Device::Gpu,
        };
        let trace = config.trace.as_deref().map(Trace::open).transpose().map_err(invalid)?;
        let apply_budgets = || {
            if device.needs_a_gpus_buffer_cache() {
                budget::imitate_gpu_buffer_cache()?;
            }
            budget::apply(&config.budgets)
        };
        mlx::on_owner(device, || Ok(apply_budgets()))?.map_err(|error| Failure(Code::ORT_EP_FAIL, error))?;
        if config.budgets.iter().any(|(limit, _)| *limit == Limit::Wired)
            && let Some(place) = mlx::where_wiring_is_ignored()
        {
            logger.warn(&format!("wired_limit_bytes has no effect {place}"));
        }
        let capture = CaptureRequest::from_environment(device, backend, logger);
        Ok(Self { config, device, trace, capture, partitions: AtomicUsize::new(0) })
    }

    fn claim(&self, offer: &Offer) -> Result<Vec<Vec<usize>>> {
        // Bodies are offered first. Left alone, they come again inside their node, to run as one.
        if offer.parent.as_ref().is_some_and(|parent| self.refusals(parent)[0].is_none()) {
            return Ok(Vec::new());
        }
        let mut supported = Vec::new();
        for ((node, refusal), &taken) in
            offer.graph.nodes.iter().zip(self.refusals(&offer.graph)).zip(&offer.taken)
        {
            supported.push(!taken && refusal.is_none());
            if !taken && let Some(reason) = refusal {
                log::refusal(&self.config, node, &reason);
                self.trace.iter().for_each(|trace| explain::refusal(trace, node, &reason));
            }
        }
        let groups = partition::partition(&offer.graph, &supported);
        log::claims(&self.config, self.device, &groups, supported.len());
        self.flush_trace()?;
        Ok(groups)
    }

    fn compile(&self, partitions: Vec<Graph>) -> Result<Vec<CompiledPartition>> {
        mlx::on_owner(self.device, || {
            let mut weights = Weights::default();
            let load = |mut graph: Graph| {
                let _span = events::span("load");
                let partition = self.partitions.fetch_add(1, Ordering::Relaxed);
                let nodes = graph.nodes.len();
                let rewrites = rewrite::apply(&mut graph, &self.rules(&[]));
                let mut program = Program::load(&graph, self.rules(&[]).bind(&graph)?, &mut weights)?;
                if self.config.compile.unwrap_or(self.device.compiles_by_default()) {
                    program.enable_compiling();
                }
                log::compiled(&self.config, &program, &rewrites);
                self.trace
                    .iter()
                    .for_each(|trace| explain::partition(trace, partition, nodes, &program, &rewrites));
                let trace = self.trace.clone();
                let capture = self.capture.clone();
                let observer = Observer {
                    partition,
                    verbose: self.config.verbose,
                    trace,
                    capture,
                    seen: Default::default(),
                };
                let loaded = Owned::new(Loaded { program, observer, buffer_cache: Default::default() });
                Ok(CompiledPartition { device: self.device, loaded, running: Mutex::default() })
            };
            let kernels =
                events::tracing_to(self.trace.as_ref(), || partitions.into_iter().map(load).collect());
            drop(weights);
            budget::trim_buffer_cache()?;
            self.flush_trace()?;
            kernels
        })
    }

    fn run(partition: &CompiledPartition, context: &Context) -> Result<()> {
        mlx::ensure_usable()?;
        let _running = partition.running.lock();
        mlx::on_owner(partition.device, || {
            let Loaded { program, observer, buffer_cache } = partition.loaded.get();
            let outcome = observer
                .run(program, context, |log| buffer_cache.measure(|| run::run(program, context, log)));
            mlx::take_warnings().iter().for_each(|warning| context.warn(warning));
            outcome
        })
    }
}
