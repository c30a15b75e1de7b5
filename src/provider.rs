//! ONNX Runtime's callbacks, wired to the rest: bind, partition, rewrite, bind again, plan and run.

use std::cell::RefCell;
use std::ffi::CStr;
use std::sync::Mutex;

use anyhow::{Result, anyhow};

use crate::bind::Rules;
use crate::config::Config;
use crate::ir::{Graph, Shape};
use crate::mlx::memory::Limit;
use crate::mlx::{self, Backend, Device, Owned};
use crate::ort::{Code, Context, Failure, Hardware, Logger, Offer, Provider};
use crate::run::{Program, Weights};
use crate::{budget, ops, partition, report, rewrite, run};

const APPLE: u32 = 0x106b;
const NVIDIA: u32 = 0x10de;

pub struct Mlx {
    config: Config,
    device: Device,
}

pub struct Kernel {
    device: Device,
    verbose: bool,
    loaded: Owned<Loaded>,
    /// One partition's runs queue, where interleaving them would only add up their memory.
    running: Mutex<()>,
}

struct Loaded {
    program: Program,
    /// The input shapes that the memory plan was last logged for.
    reported: RefCell<Option<Vec<Shape>>>,
    /// Last, so that it trims the cache after the weights have gone into it.
    cache: budget::CacheShare,
}

impl Mlx {
    fn rules<'a>(&self, exclude: &'a [String]) -> Rules<'a> {
        Rules { find: ops::find, device: self.device, exclude }
    }

    /// Why each node cannot be ours, if it cannot.
    fn refusals(&self, graph: &Graph) -> Vec<Option<anyhow::Error>> {
        self.rules(&self.config.exclude).bind_each(graph).map(Result::err).collect()
    }
}

impl Provider for Mlx {
    const NAME: &'static CStr = c"MLXExecutionProvider";

    type Kernel = Kernel;

    fn hardware() -> Result<Hardware> {
        let backend = mlx::backend()?;
        let gpu_vendor = match backend {
            Backend::Metal => Some(APPLE),
            Backend::Cuda => Some(NVIDIA),
            Backend::Cpu => None,
        };
        Ok(Hardware { gpu_vendor, metadata: vec![("backend", backend.to_string())] })
    }

    fn new(session: &[(String, String)], logger: &Logger) -> Result<Self, Failure> {
        let invalid = |error| Failure(Code::ORT_INVALID_ARGUMENT, error);
        let config = Config::new(session, |name| std::env::var_os(name)).map_err(invalid)?;
        let backend = mlx::backend()?;
        let device = match (config.device, backend) {
            (Some(Device::Gpu), Backend::Cpu) => {
                return Err(invalid(anyhow!(
                    "device is gpu, but MLX has no GPU here; use auto, cpu or cpu_as_gpu"
                )));
            }
            (Some(device), _) => device,
            (None, Backend::Cpu) => Device::Cpu,
            (None, _) => Device::Gpu,
        };
        let apply_budgets = || {
            if (device, backend) == (Device::CpuAsGpu, Backend::Cpu) {
                budget::imitate_metal_cache()?;
            }
            budget::apply(&config.budgets)
        };
        mlx::on_owner(device, || Ok(apply_budgets()))?.map_err(|error| Failure(Code::ORT_EP_FAIL, error))?;
        if backend != Backend::Metal && config.budgets.iter().any(|(limit, _)| *limit == Limit::Wired) {
            logger.warn(&format!("wired_limit_bytes has no effect on MLX's {backend} back end"));
        }
        Ok(Self { config, device })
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
            if let Some(reason) = refusal.filter(|_| !taken) {
                report::refusal(&self.config, node, &reason);
            }
        }
        let groups = partition::partition(&offer.graph, &supported);
        report::claims(&self.config, self.device, &groups, supported.len());
        Ok(groups)
    }

    fn compile(&self, partitions: Vec<Graph>) -> Result<Vec<Kernel>> {
        mlx::on_owner(self.device, || {
            let mut weights = Weights::default();
            let load = |mut graph: Graph| {
                let rewrites = rewrite::apply(&mut graph, &self.rules(&[]));
                let program = Program::load(&graph, self.rules(&[]).bind(&graph)?, &mut weights)?;
                report::compiled(&self.config, &program, &rewrites);
                let loaded =
                    Owned::new(Loaded { program, reported: RefCell::default(), cache: Default::default() });
                Ok(Kernel {
                    device: self.device,
                    verbose: self.config.verbose,
                    loaded,
                    running: Mutex::default(),
                })
            };
            let kernels = partitions.into_iter().map(load).collect();
            drop(weights);
            budget::trim_cache()?;
            kernels
        })
    }

    fn run(kernel: &Kernel, context: &Context) -> Result<()> {
        mlx::ensure_usable()?;
        let _running = kernel.running.lock();
        mlx::on_owner(kernel.device, || {
            let Loaded { program, reported, cache } = kernel.loaded.get();
            if kernel.verbose {
                let shapes = Some(run::input_shapes(program, context)?);
                if reported.replace(shapes.clone()) != shapes {
                    report::memory_plan(run::measure(program, context)?);
                }
            }
            cache.watch(|| run::run(program, context))
        })
    }
}
