//! `OrtEpFactory`: checks the host, names the hardware and makes one provider for each session.

use std::cell::Cell;
use std::ffi::{CStr, c_char};
use std::sync::OnceLock;
use std::{ptr, slice};

use anyhow::{Context, Result, ensure};
use ort_sys::*;

use super::api::{API, api, c_text, check, ep_api, quietly, status, text};
use super::ep::Ep;
use super::{Hardware, Logger, Provider};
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

/// Checks that the provider can serve a host of this version.
fn admit(version: &str) -> Result<()> {
    let (major, minor) = OLDEST_HOST;
    ensure!(
        is_supported(version),
        "the MLX provider needs ONNX Runtime {major}.{minor} or later, and this is {version}"
    );
    // One function table serves all hosts. It reads another copy's objects only if their layout is the same.
    static FIRST_HOST: OnceLock<String> = OnceLock::new();
    let first = FIRST_HOST.get_or_init(|| version.to_owned());
    ensure!(
        first == version,
        "the MLX provider is already registered with ONNX Runtime {first} in this process, and cannot also \
         serve ONNX Runtime {version}; have every library use one version, or use separate processes"
    );
    Ok(())
}

/// The host sees a pointer to the first field.
#[repr(C)]
struct Factory {
    table: OrtEpFactory,
    hardware: Hardware,
    /// Describes our GPU, if the host did not discover it.
    described_gpu: Cell<*mut OrtHardwareDevice>,
}

impl Drop for Factory {
    fn drop(&mut self) {
        // SAFETY: the device is ours or null, and the host has released what referred to it.
        unsafe { (ep_api().ReleaseHardwareDevice)(self.described_gpu.get()) }
    }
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
        if let Err(error) = admit(&text(((*base).GetVersionString)())) {
            let create_status = (&raw const (*((*base).GetApi)(1)).CreateStatus).read();
            return create_status(OrtErrorCode::ORT_FAIL, c_text(&error.to_string()).as_ptr());
        }
        API.get_or_init(|| (*((*base).GetApi)(API_VERSION)).clone());
    }
    status(|| {
        capacity.checked_sub(1).context("the host left no room for a factory")?;
        let table = OrtEpFactory {
            ort_version_supported: API_VERSION,
            GetName: name::<P>,
            GetVendor: vendor,
            GetSupportedDevices: supported_devices,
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
        };
        let factory = Box::new(Factory { table, hardware: P::hardware()?, described_gpu: Cell::default() });
        // SAFETY: both are the host's output arguments, with room for one.
        unsafe { (*factories, *count) = (Box::into_raw(factory).cast(), 1) };
        Ok(())
    })
}

/// # Safety
///
/// `factory` came from [`create_factory`] and is not used again.
pub unsafe fn release_factory(factory: *mut OrtEpFactory) -> OrtStatusPtr {
    // SAFETY: as documented.
    drop(unsafe { Box::from_raw(factory.cast::<Factory>()) });
    OrtStatusPtr::default()
}

extern "C" fn name<P: Provider>(_: *const OrtEpFactory) -> *const c_char {
    P::NAME.as_ptr()
}

extern "C" fn vendor(_: *const OrtEpFactory) -> *const c_char {
    c"ort-mlx".as_ptr()
}

unsafe extern "C" fn vendor_id(factory: *const OrtEpFactory) -> u32 {
    // SAFETY: the host hands back the `Factory` that we made.
    match unsafe { &*factory.cast::<Factory>() }.hardware.gpu {
        Some(gpu) if gpu.is_ours => gpu.vendor_id,
        _ => 0,
    }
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
        let mut keys = ptr::null();
        let mut values = ptr::null();
        let mut count = 0;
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

/// The kind is read as an integer, since a newer host may have some that the enum lacks.
fn is_of_kind(device: *const OrtHardwareDevice, kind: OrtHardwareDeviceType) -> bool {
    type ReturnsEnum = unsafe extern "system" fn(*const OrtHardwareDevice) -> OrtHardwareDeviceType;
    type ReturnsInteger = unsafe extern "system" fn(*const OrtHardwareDevice) -> i32;
    // SAFETY: C returns an enum as an int, and the host keeps its devices alive.
    unsafe {
        std::mem::transmute::<ReturnsEnum, ReturnsInteger>(api().HardwareDevice_Type)(device) == kind as i32
    }
}

impl Factory {
    /// The hardware that the provider runs on, among the `discovered` if it is there.
    ///
    /// The host misses GPUs, in containers for one. Offering the CPU in their place would draw the
    /// sessions whose policy asks for a CPU, and lose those that ask for a GPU.
    fn device(&self, discovered: &[*const OrtHardwareDevice]) -> Result<*const OrtHardwareDevice> {
        use OrtHardwareDeviceType::*;
        // SAFETY: the host keeps its devices alive.
        let vendor_id = |device| unsafe { (api().HardwareDevice_VendorId)(device) };
        let mut discovered = discovered.iter().copied();
        let Some(gpu) = self.hardware.gpu else {
            return discovered
                .find(|&one| is_of_kind(one, OrtHardwareDeviceType_CPU))
                .context("there is no CPU");
        };
        let is_our_gpu =
            |&one: &_| is_of_kind(one, OrtHardwareDeviceType_GPU) && vendor_id(one) == gpu.vendor_id;
        if let Some(device) = discovered.find(is_our_gpu) {
            return Ok(device);
        }
        if self.described_gpu.get().is_null() {
            // SAFETY: the host copies the name, and writes a device that we release with the factory.
            check(unsafe {
                (ep_api().CreateHardwareDevice)(
                    OrtHardwareDeviceType_GPU,
                    gpu.vendor_id,
                    0,
                    gpu.vendor.as_ptr(),
                    ptr::null(),
                    self.described_gpu.as_ptr(),
                )
            })?;
        }
        Ok(self.described_gpu.get())
    }
}

unsafe extern "C" fn supported_devices(
    factory: *mut OrtEpFactory,
    devices: *const *const OrtHardwareDevice,
    device_count: usize,
    chosen: *mut *mut OrtEpDevice,
    capacity: usize,
    chosen_count: *mut usize,
) -> OrtStatusPtr {
    status(|| {
        capacity.checked_sub(1).context("the host left no room for a device")?;
        // SAFETY: the host hands back our `Factory`, with `device_count` live devices and room for one result.
        unsafe {
            let ours = &*factory.cast::<Factory>();
            let device = ours.device(slice::from_raw_parts(devices, device_count))?;
            let metadata = Pairs::new(&ours.hardware.metadata);
            check((ep_api().CreateEpDevice)(factory, device, metadata.0, ptr::null(), chosen))?;
            *chosen_count = 1;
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
    use super::*;

    #[test]
    fn versions_compare_as_numbers() {
        assert_eq!(
            ["1.9.0", "1.26.1", "1.27.0", "1.100.0", "2.0.0"].map(is_supported),
            [false, false, true, true, true]
        );
    }
}
