//! `OrtEp` and `OrtNodeComputeInfo`: claiming nodes, compiling partitions and running them.

use std::ffi::{c_char, c_void};
use std::{ptr, slice};

use anyhow::Result;
use ort_sys::{OrtGraph, OrtKernelContext, OrtNode, OrtStatusPtr};

use super::api::{check, ep_api, quietly, status};
use super::import::Importer;
use super::{Context, Provider};
use crate::sys::ep::*;

/// The host sees a pointer to the first field.
#[repr(C)]
pub(super) struct Ep<P> {
    table: OrtEp,
    provider: P,
}

#[repr(C)]
struct Compiled<P: Provider> {
    table: OrtNodeComputeInfo,
    partition: P::Partition,
}

impl<P: Provider> Ep<P> {
    pub fn new(provider: P) -> Self {
        let table = OrtEp {
            ort_version_supported: API_VERSION,
            GetName: name::<P>,
            GetCapability: get_capability::<P>,
            Compile: compile::<P>,
            ReleaseNodeComputeInfos: release_compiled::<P>,
            GetPreferredDataLayout: None,
            ShouldConvertDataLayoutForOp: None,
            SetDynamicOptions: None,
            OnRunStart: None,
            OnRunEnd: None,
            CreateAllocator: None,
            CreateSyncStreamForDevice: None,
            GetCompiledModelCompatibilityInfo: None,
            GetKernelRegistry: None,
            IsConcurrentRunSupported: None,
        };
        Self { table, provider }
    }
}

extern "C" fn name<P: Provider>(_: *const OrtEp) -> *const c_char {
    P::NAME.as_ptr()
}

unsafe extern "C" fn get_capability<P: Provider>(
    ep: *mut OrtEp,
    graph: *const OrtGraph,
    support: *mut OrtEpGraphSupportInfo,
) -> OrtStatusPtr {
    status(|| {
        // SAFETY: the host hands back the `Ep` that we made.
        let provider = unsafe { &(*ep.cast::<Ep<P>>()).provider };
        let mut importer = Importer::default();
        let (offer, handles) = importer.offer(graph)?;
        // The host can free its own weights if ours are copied at compile time.
        let options = OrtNodeFusionOptions {
            ort_version_supported: API_VERSION,
            drop_constant_initializers: !provider.takes_weights_as_inputs(),
        };
        for group in provider.claim(offer)? {
            let nodes: Vec<_> = group.iter().map(|&index| handles[index]).collect();
            // SAFETY: the nodes belong to the offered graph.
            check(unsafe {
                (ep_api().EpGraphSupportInfo_AddNodesToFuse)(support, nodes.as_ptr(), nodes.len(), &options)
            })?;
        }
        Ok(())
    })
}

unsafe extern "C" fn compile<P: Provider>(
    ep: *mut OrtEp,
    graphs: *mut *const OrtGraph,
    fused_nodes: *mut *const OrtNode,
    count: usize,
    results: *mut *mut OrtNodeComputeInfo,
    _context_nodes: *mut *mut OrtNode,
) -> OrtStatusPtr {
    status(|| {
        // SAFETY: the host hands back the `Ep` that we made, and three arrays of `count` entries.
        let (provider, graphs, fused_nodes, results) = unsafe {
            (
                &(*ep.cast::<Ep<P>>()).provider,
                slice::from_raw_parts(graphs, count),
                slice::from_raw_parts(fused_nodes, count),
                slice::from_raw_parts_mut(results, count),
            )
        };
        let mut importer = Importer::default();
        let partitions =
            graphs.iter().zip(fused_nodes).map(|(&graph, &fused)| importer.partition(graph, fused));
        let compiled = provider.compile(partitions.collect::<Result<_>>()?)?;
        for (result, partition) in results.iter_mut().zip(compiled) {
            let table = OrtNodeComputeInfo {
                ort_version_supported: API_VERSION,
                CreateState: create_state,
                Compute: compute::<P>,
                ReleaseState: release_state,
            };
            *result = Box::into_raw(Box::new(Compiled::<P> { table, partition })).cast();
        }
        Ok(())
    })
}

unsafe extern "C" fn release_compiled<P: Provider>(
    _: *mut OrtEp,
    infos: *mut *mut OrtNodeComputeInfo,
    count: usize,
) {
    for index in 0..count {
        // SAFETY: the host hands back, once, `count` of the boxes that `compile` made, or nulls.
        quietly(|| unsafe {
            if let Some(compiled) = ptr::NonNull::new(*infos.add(index)) {
                drop(Box::from_raw(compiled.as_ptr().cast::<Compiled<P>>()));
            }
        });
    }
}

unsafe extern "C" fn create_state(
    _: *mut OrtNodeComputeInfo,
    _: *mut OrtNodeComputeContext,
    state: *mut *mut c_void,
) -> OrtStatusPtr {
    // SAFETY: it is the host's output argument.
    unsafe { *state = ptr::null_mut() };
    OrtStatusPtr::default()
}

extern "C" fn release_state(_: *mut OrtNodeComputeInfo, _: *mut c_void) {}

unsafe extern "C" fn compute<P: Provider>(
    info: *mut OrtNodeComputeInfo,
    _: *mut c_void,
    context: *mut OrtKernelContext,
) -> OrtStatusPtr {
    // SAFETY: the host hands back a box that `compile` made.
    let partition = unsafe { &(*info.cast::<Compiled<P>>()).partition };
    status(|| Ok(P::run(partition, &Context(context))?))
}
