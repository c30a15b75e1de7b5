//! ONNX Runtime's callbacks, wired to the rest: bind, partition, rewrite, bind again, plan and run.

use std::collections::HashSet;
use std::ffi::CStr;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use anyhow::{Result, anyhow};

use crate::claim::{self, Exclusions};
use crate::config::Config;
use crate::ir::{Graph, Node};
use crate::load::host_tables::{self, Stage};
use crate::load::{CompiledPartition, Loader};
use crate::mlx::memory::Limit;
use crate::mlx::{self, Backend, Device, counters};
use crate::ort::{Code, Context, Failure, Gpu, Hardware, Logger, Offer, Provider};
use crate::report::gpu_capture::CaptureRequest;
use crate::report::{explain, log};
use crate::trace::Trace;
use crate::{budget, partition};

// Policies favour a provider of the GPU's own vendor, and then go by name, which would put Core ML first.
const APPLE: Gpu = Gpu { vendor_id: 0x106b, vendor: c"Apple", is_ours: true };
const NVIDIA: Gpu = Gpu { vendor_id: 0x10de, vendor: c"NVIDIA", is_ours: false };

const CONTEXT_OPTION: &str = "ep.context_enable";

const LEAKS: &str = "its sequence or optional is needed outside the partition, which can give only tensors";

static SESSIONS: AtomicU64 = AtomicU64::new(0);

pub struct Mlx {
    loader: Arc<Loader>,
    /// How many partitions have been compiled.
    partitions: AtomicUsize,
    exclusions: Exclusions,
    /// The names of the refused nodes, which the host may offer more than once.
    refused: Mutex<HashSet<String>>,
    logger: Logger,
}

impl Mlx {
    fn report_refusal(&self, node: &Node, reason: &anyhow::Error) {
        log::refusal(&self.loader.config, node, reason);
        self.loader.trace.iter().for_each(|trace| explain::refusal(trace, node, reason));
        if self.refused.lock().is_ok_and(|mut names| names.insert(node.name.clone())) {
            counters::REFUSED_NODES.add_at_load(1);
        }
    }

    /// Why each node cannot be ours, if it cannot.
    fn refusals(&self, graph: &Graph) -> Vec<Option<anyhow::Error>> {
        self.loader.rules(&self.loader.config.exclude).bind_each(graph).map(Result::err).collect()
    }

    /// The groups of the nodes that can be ours. It reports each of the others.
    fn groups(&self, offer: &Offer) -> Vec<Vec<usize>> {
        let graph = &offer.graph;
        let mut supported = Vec::new();
        for ((node, refusal), &taken) in graph.nodes.iter().zip(self.refusals(graph)).zip(&offer.taken) {
            supported.push(!taken && refusal.is_none());
            if !taken && let Some(reason) = refusal {
                self.report_refusal(node, &reason);
            }
        }
        loop {
            let groups = partition::partition(graph, &supported);
            let leaking = partition::leaking_containers(graph, &groups);
            if leaking.is_empty() {
                return groups;
            }
            for node in leaking {
                supported[node] = false;
                self.report_refusal(&graph.nodes[node], &anyhow!(LEAKS));
            }
        }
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
        let session = SESSIONS.fetch_add(1, Ordering::Relaxed);
        let exclusions = Exclusions::new(&config.exclude);
        Ok(Self {
            loader: Arc::new(Loader { session, config, device, trace, capture }),
            partitions: AtomicUsize::new(0),
            exclusions,
            refused: Mutex::default(),
            logger: logger.clone(),
        })
    }

    fn claim(&self, mut offer: Offer) -> Result<Vec<Vec<usize>>> {
        for graph in offer.parent.iter_mut().chain([&mut offer.graph]) {
            host_tables::mark(graph, &self.loader.rules(&[]), Stage::Claiming);
        }
        // Bodies are offered first. Left alone, they come again inside their node, to run as one.
        if offer.parent.as_ref().is_some_and(|parent| self.refusals(parent)[0].is_none()) {
            return Ok(Vec::new());
        }
        let graph = &offer.graph;
        if offer.parent.is_none() {
            self.exclusions.note(graph);
        }
        let mut groups = self.groups(&offer);
        if self.loader.config.only_worthwhile {
            let too_small;
            (groups, too_small) = claim::worthwhile(graph, groups);
            for node in too_small.concat() {
                self.report_refusal(&graph.nodes[node], &anyhow!(claim::NOT_WORTHWHILE));
            }
        }
        log::claims(&self.loader.config, self.loader.device, &groups, graph.nodes.len());
        self.loader.flush_trace()?;
        Ok(groups)
    }

    fn takes_weights_as_inputs(&self) -> bool {
        self.loader.config.has_session_weights
    }

    fn compile(&self, partitions: Vec<Graph>) -> Result<Vec<CompiledPartition>> {
        for name in self.exclusions.take_unmatched() {
            self.logger
                .warn(&format!("exclude names {name:?}, but no operator or node in the model has that name"));
        }
        counters::CLAIMED_NODES.add_at_load(partitions.iter().map(|graph| graph.nodes.len()).sum());
        self.loader.loading(|weights| {
            let compile = |graph| {
                let number = self.partitions.fetch_add(1, Ordering::Relaxed);
                CompiledPartition::new(&self.loader, graph, number, weights)
            };
            partitions.into_iter().map(compile).collect()
        })
    }

    fn run(partition: &CompiledPartition, context: &Context) -> Result<()> {
        partition.run(context)
    }
}
