//! The plugin half of ONNX Runtime's C API, which `ort-sys` leaves out, as of API 24.
//!
//! `make check-abi` compares every offset, size and function type with the real headers. Callbacks
//! that the provider leaves null are `Unused`.

#![allow(non_snake_case)]

use std::ffi::{c_char, c_void};

use ort_sys::{
    OrtAllocator, OrtEpDevice, OrtGraph, OrtHardwareDevice, OrtHardwareDeviceType, OrtKernelContext,
    OrtKeyValuePairs, OrtLogger, OrtMemoryInfo, OrtNode, OrtSessionOptions, OrtStatusPtr,
};

pub const API_VERSION: u32 = 24;

pub type Unused = Option<unsafe extern "C" fn()>;

pub enum OrtEpGraphSupportInfo {}
pub enum OrtNodeComputeContext {}
pub enum OrtDataTransferImpl {}

/// A field's name, offset and type.
#[cfg(test)]
type Field = (&'static str, usize, &'static str);

macro_rules! plugin_structs {
    ($(struct $name:ident { $($field:ident: $type:ty,)* })*) => {
        $(#[repr(C)] pub struct $name { $(pub $field: $type,)* })*

        /// Each struct's name and size, with its fields' names, offsets and types.
        #[cfg(test)]
        pub fn layouts() -> Vec<(&'static str, usize, Vec<Field>)> {
            vec![$((
                stringify!($name),
                size_of::<$name>(),
                vec![$((stringify!($field), std::mem::offset_of!($name, $field), stringify!($type))),*],
            )),*]
        }
    };
}

plugin_structs! {
    struct OrtEpFactory {
        ort_version_supported: u32,
        GetName: unsafe extern "C" fn(*const OrtEpFactory) -> *const c_char,
        GetVendor: unsafe extern "C" fn(*const OrtEpFactory) -> *const c_char,
        GetSupportedDevices: unsafe extern "C" fn(
            *mut OrtEpFactory, *const *const OrtHardwareDevice, usize, *mut *mut OrtEpDevice, usize, *mut usize
        ) -> OrtStatusPtr,
        CreateEp: unsafe extern "C" fn(
            *mut OrtEpFactory, *const *const OrtHardwareDevice, *const *const OrtKeyValuePairs, usize,
            *const OrtSessionOptions, *const OrtLogger, *mut *mut OrtEp
        ) -> OrtStatusPtr,
        ReleaseEp: unsafe extern "C" fn(*mut OrtEpFactory, *mut OrtEp),
        GetVendorId: unsafe extern "C" fn(*const OrtEpFactory) -> u32,
        GetVersion: unsafe extern "C" fn(*const OrtEpFactory) -> *const c_char,
        ValidateCompiledModelCompatibilityInfo: Unused,
        CreateAllocator: unsafe extern "C" fn(
            *mut OrtEpFactory, *const OrtMemoryInfo, *const OrtKeyValuePairs, *mut *mut OrtAllocator
        ) -> OrtStatusPtr,
        ReleaseAllocator: unsafe extern "C" fn(*mut OrtEpFactory, *mut OrtAllocator),
        CreateDataTransfer: unsafe extern "C" fn(*mut OrtEpFactory, *mut *mut OrtDataTransferImpl) -> OrtStatusPtr,
        IsStreamAware: unsafe extern "C" fn(*const OrtEpFactory) -> bool,
        CreateSyncStreamForDevice: Unused,
        GetHardwareDeviceIncompatibilityDetails: Unused,
        CreateExternalResourceImporterForDevice: Unused,
        GetNumCustomOpDomains: Unused,
        GetCustomOpDomains: Unused,
    }

    struct OrtEp {
        ort_version_supported: u32,
        GetName: unsafe extern "C" fn(*const OrtEp) -> *const c_char,
        GetCapability: unsafe extern "C" fn(*mut OrtEp, *const OrtGraph, *mut OrtEpGraphSupportInfo) -> OrtStatusPtr,
        Compile: unsafe extern "C" fn(
            *mut OrtEp, *mut *const OrtGraph, *mut *const OrtNode, usize, *mut *mut OrtNodeComputeInfo,
            *mut *mut OrtNode
        ) -> OrtStatusPtr,
        ReleaseNodeComputeInfos: unsafe extern "C" fn(*mut OrtEp, *mut *mut OrtNodeComputeInfo, usize),
        GetPreferredDataLayout: Unused,
        ShouldConvertDataLayoutForOp: Unused,
        SetDynamicOptions: Unused,
        OnRunStart: Unused,
        OnRunEnd: Unused,
        CreateAllocator: Unused,
        CreateSyncStreamForDevice: Unused,
        GetCompiledModelCompatibilityInfo: Unused,
        GetKernelRegistry: Unused,
        IsConcurrentRunSupported: Unused,
    }

    struct OrtNodeComputeInfo {
        ort_version_supported: u32,
        CreateState: unsafe extern "C" fn(
            *mut OrtNodeComputeInfo, *mut OrtNodeComputeContext, *mut *mut c_void
        ) -> OrtStatusPtr,
        Compute: unsafe extern "C" fn(*mut OrtNodeComputeInfo, *mut c_void, *mut OrtKernelContext) -> OrtStatusPtr,
        ReleaseState: unsafe extern "C" fn(*mut OrtNodeComputeInfo, *mut c_void),
    }

    struct OrtNodeFusionOptions {
        ort_version_supported: u32,
        drop_constant_initializers: bool,
    }

    // ONNX Runtime owns this table, so only its start is declared.
    struct OrtEpApi {
        CreateEpDevice: unsafe extern "C" fn(
            *mut OrtEpFactory, *const OrtHardwareDevice, *const OrtKeyValuePairs, *const OrtKeyValuePairs,
            *mut *mut OrtEpDevice
        ) -> OrtStatusPtr,
        ReleaseEpDevice: Unused,
        EpGraphSupportInfo_AddNodesToFuse: unsafe extern "C" fn(
            *mut OrtEpGraphSupportInfo, *const *const OrtNode, usize, *const OrtNodeFusionOptions
        ) -> OrtStatusPtr,
        EpGraphSupportInfo_AddSingleNode: Unused,
        NodeComputeContext_NodeName: Unused,
        EpDevice_AddAllocatorInfo: Unused,
        MemoryInfo_GetMemoryDevice: Unused,
        Value_GetMemoryDevice: Unused,
        MemoryDevice_AreEqual: Unused,
        MemoryDevice_GetDeviceType: Unused,
        MemoryDevice_GetMemoryType: Unused,
        MemoryDevice_GetVendorId: Unused,
        MemoryDevice_GetDeviceId: Unused,
        SyncStream_GetImpl: Unused,
        SyncStream_GetSyncId: Unused,
        GetSyncIdForLastWaitOnSyncStream: Unused,
        CreateHardwareDevice: unsafe extern "C" fn(
            OrtHardwareDeviceType, u32, u32, *const c_char, *const OrtKeyValuePairs, *mut *mut OrtHardwareDevice
        ) -> OrtStatusPtr,
        ReleaseHardwareDevice: unsafe extern "C" fn(*mut OrtHardwareDevice),
    }
}
