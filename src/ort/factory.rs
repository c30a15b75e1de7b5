//! `OrtEpFactory`: checks the host, names the hardware and makes one provider for each session.

use std::ffi::{CStr, c_char};
use std::{ptr, slice};

use anyhow::{Context, Result};
use ort_sys::*;

use super::api::{API, api, c_text, check, ep_api, quietly, status, text};
use super::ep::Ep;
use super::{Logger, Provider};
use crate::sys::ep::*;

/// Earlier hosts do not pass a fused `If` the values that it captures.
const OLDEST_HOST: (u32, u32) = (1, 27);

const VERSION: &CStr = match CStr::from_bytes_with_nul(concat!(env!("CARGO_PKG_VERSION"), "\0").as_bytes()) {
    Ok(version) => version,
    Err(_) => panic!("the version has a NUL"),
};

fn is_supported(version: &str) -> bool {
    let mut numbers = version.split('.').map(|part| part.parse().unwrap_or(0));
    (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)) >= OLDEST_HOST
}

/// # Safety
///
/// The arguments are those that the host passed to `CreateEpFactories`.
pub unsafe fn create_factory<P: Provider>(
    base: *const OrtApiBase,
    factories: *mut *mut OrtEpFactory,
    capacity: usize,
    count: *mut usize,
) -> OrtStatusPtr {
    // SAFETY: the host passes its entry table. Every version of the API starts with `CreateStatus`.
    unsafe {
        let version = text(((*base).GetVersionString)());
        if !is_supported(&version) {
            let (major, minor) = OLDEST_HOST;
            let message = format!(
                "the MLX provider needs ONNX Runtime {major}.{minor} or later, and this is {version}"
            );
            let create_status = (&raw const (*((*base).GetApi)(1)).CreateStatus).read();
            return create_status(OrtErrorCode::ORT_FAIL, c_text(&message).as_ptr());
        }
        API.get_or_init(|| (*((*base).GetApi)(API_VERSION)).clone());
    }
    status(|| {
        capacity.checked_sub(1).context("the host left no room for a factory")?;
        let factory = Box::new(OrtEpFactory {
            ort_version_supported: API_VERSION,
            GetName: name::<P>,
            GetVendor: vendor,
            GetSupportedDevices: supported_devices::<P>,
            CreateEp: create_ep::<P>,
            ReleaseEp: release_ep::<P>,
            GetVendorId: vendor_id,
            GetVersion: version,
            ValidateCompiledModelCompatibilityInfo: None,
            CreateAllocator: create_allocator,
            ReleaseAllocator: release_allocator,
            CreateDataTransfer: create_data_transfer,
            IsStreamAware: is_stream_aware,
            CreateSyncStreamForDevice: None,
            GetHardwareDeviceIncompatibilityDetails: None,
            CreateExternalResourceImporterForDevice: None,
            GetNumCustomOpDomains: None,
            GetCustomOpDomains: None,
        });
        // SAFETY: both are the host's output arguments, with room for one.
        unsafe { (*factories, *count) = (Box::into_raw(factory), 1) };
        Ok(())
    })
}

/// # Safety
///
/// `factory` came from [`create_factory`] and is not used again.
pub unsafe fn release_factory(factory: *mut OrtEpFactory) -> OrtStatusPtr {
    // SAFETY: as documented.
    drop(unsafe { Box::from_raw(factory) });
    OrtStatusPtr::default()
}

extern "C" fn name<P: Provider>(_: *const OrtEpFactory) -> *const c_char {
    P::NAME.as_ptr()
}

extern "C" fn vendor(_: *const OrtEpFactory) -> *const c_char {
    c"ort-mlx".as_ptr()
}

extern "C" fn vendor_id(_: *const OrtEpFactory) -> u32 {
    0
}

extern "C" fn version(_: *const OrtEpFactory) -> *const c_char {
    VERSION.as_ptr()
}

extern "C" fn is_stream_aware(_: *const OrtEpFactory) -> bool {
    false
}

// Inputs and outputs stay in the host's CPU memory, so there is no allocator and nothing to transfer.

unsafe extern "C" fn create_allocator(
    _: *mut OrtEpFactory,
    _: *const OrtMemoryInfo,
    _: *const OrtKeyValuePairs,
    allocator: *mut *mut OrtAllocator,
) -> OrtStatusPtr {
    // SAFETY: it is the host's output argument.
    unsafe { *allocator = ptr::null_mut() };
    OrtStatusPtr::default()
}

extern "C" fn release_allocator(_: *mut OrtEpFactory, _: *mut OrtAllocator) {}

unsafe extern "C" fn create_data_transfer(
    _: *mut OrtEpFactory,
    transfer: *mut *mut OrtDataTransferImpl,
) -> OrtStatusPtr {
    // SAFETY: it is the host's output argument.
    unsafe { *transfer = ptr::null_mut() };
    OrtStatusPtr::default()
}

struct Pairs(*mut OrtKeyValuePairs);

impl Pairs {
    fn new(entries: &[(&str, String)]) -> Self {
        let mut pairs = ptr::null_mut();
        // SAFETY: the host makes the object and copies each string.
        unsafe {
            (api().CreateKeyValuePairs)(&mut pairs);
            for (key, value) in entries {
                (api().AddKeyValuePair)(pairs, c_text(key).as_ptr(), c_text(value).as_ptr());
            }
        }
        Self(pairs)
    }

    fn entries(&self) -> Vec<(String, String)> {
        let (mut keys, mut values, mut count) = (ptr::null(), ptr::null(), 0);
        // SAFETY: the host returns two arrays of `count` C strings that live as long as the object.
        unsafe {
            (api().GetKeyValuePairs)(self.0, &mut keys, &mut values, &mut count);
            (0..count).map(|index| (text(*keys.add(index)), text(*values.add(index)))).collect()
        }
    }
}

impl Drop for Pairs {
    fn drop(&mut self) {
        // SAFETY: the object is ours.
        unsafe { (api().ReleaseKeyValuePairs)(self.0) }
    }
}

/// The GPU of this vendor, or the CPU if there is none or the host did not discover it.
fn choose<D: Copy>(devices: &[(D, OrtHardwareDeviceType, u32)], gpu_vendor: Option<u32>) -> Option<D> {
    use OrtHardwareDeviceType::*;
    let gpu = devices
        .iter()
        .find(|&&(_, kind, vendor)| kind == OrtHardwareDeviceType_GPU && Some(vendor) == gpu_vendor);
    gpu.or(devices.iter().find(|(_, kind, _)| *kind == OrtHardwareDeviceType_CPU)).map(|&(device, ..)| device)
}

unsafe extern "C" fn supported_devices<P: Provider>(
    factory: *mut OrtEpFactory,
    devices: *const *const OrtHardwareDevice,
    device_count: usize,
    chosen: *mut *mut OrtEpDevice,
    capacity: usize,
    chosen_count: *mut usize,
) -> OrtStatusPtr {
    status(|| {
        let hardware = P::hardware()?;
        // SAFETY: the host passes `device_count` live devices, and room for `capacity` results.
        unsafe {
            *chosen_count = 0;
            let describe = |&device| {
                (device, (api().HardwareDevice_Type)(device), (api().HardwareDevice_VendorId)(device))
            };
            let devices: Vec<_> = slice::from_raw_parts(devices, device_count).iter().map(describe).collect();
            if let Some(device) = choose(&devices, hardware.gpu_vendor).filter(|_| capacity > 0) {
                let metadata = Pairs::new(&hardware.metadata);
                check((ep_api().CreateEpDevice)(factory, device, metadata.0, ptr::null(), chosen))?;
                *chosen_count = 1;
            }
        }
        Ok(())
    })
}

fn session_config(options: *const OrtSessionOptions) -> Result<Vec<(String, String)>> {
    Ok(Pairs(get!(GetSessionOptionsConfigEntries(options) -> ptr::null_mut::<OrtKeyValuePairs>())?).entries())
}

unsafe extern "C" fn create_ep<P: Provider>(
    _: *mut OrtEpFactory,
    _: *const *const OrtHardwareDevice,
    _: *const *const OrtKeyValuePairs,
    _: usize,
    options: *const OrtSessionOptions,
    logger: *const OrtLogger,
    ep: *mut *mut OrtEp,
) -> OrtStatusPtr {
    status(|| {
        let provider = P::new(&session_config(options)?, &Logger(logger))?;
        // SAFETY: it is the host's output argument.
        unsafe { *ep = Box::into_raw(Box::new(Ep::new(provider))).cast() };
        Ok(())
    })
}

unsafe extern "C" fn release_ep<P: Provider>(_: *mut OrtEpFactory, ep: *mut OrtEp) {
    // SAFETY: the host hands back, once, what `create_ep` made.
    quietly(|| drop(unsafe { Box::from_raw(ep.cast::<Ep<P>>()) }));
}

#[cfg(test)]
mod tests {
    use OrtHardwareDeviceType::*;

    use super::*;

    #[test]
    fn versions_compare_as_numbers() {
        assert_eq!(
            ["1.9.0", "1.26.1", "1.27.0", "1.100.0", "2.0.0"].map(is_supported),
            [false, false, true, true, true]
        );
    }

    #[test]
    fn the_gpu_is_reported_only_if_it_is_the_one_in_use() {
        let devices = [
            ("other", OrtHardwareDeviceType_GPU, 1),
            ("cpu", OrtHardwareDeviceType_CPU, 2),
            ("gpu", OrtHardwareDeviceType_GPU, 2),
        ];
        assert_eq!(
            [Some(2), Some(3), None].map(|vendor| choose(&devices, vendor).unwrap()),
            ["gpu", "cpu", "cpu"]
        );
    }
}
