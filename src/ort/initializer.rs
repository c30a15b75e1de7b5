//! A model's weights, left in the host's memory or in their file until they are read.

use std::ffi::{CStr, OsStr, c_char};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Weak;
use std::{ptr, slice};

use anyhow::{Context, Result, ensure};
use ort_sys::{OrtExternalInitializerInfo, OrtGraph, OrtValue, OrtValueInfo};

use super::api::api;
use super::context::tensor;
use crate::ir::{ByteSource, Constant, DType, Shape, shape};

struct InHost {
    value: *const OrtValue,
    /// Alive during the callback in which `value` is.
    callback: Weak<()>,
}

// SAFETY: the value is only read, while the host's thread waits in the callback.
unsafe impl Send for InHost {}
// SAFETY: as above.
unsafe impl Sync for InHost {}

impl ByteSource for InHost {
    fn read(&self, bytes: &mut [u8]) -> Result<()> {
        let mut copy = |stored: &[u8]| {
            ensure!(stored.len() == bytes.len(), "the constant's size does not match its shape");
            bytes.copy_from_slice(stored);
            Ok(())
        };
        self.lend(&mut copy)
    }

    fn lend(&self, take: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let _callback =
            self.callback.upgrade().context("a constant was read after its graph was released")?;
        // SAFETY: the callback is still running, so the value is alive.
        let memory = unsafe { tensor(self.value) }?.memory;
        // SAFETY: cells have the layout of bytes, and nothing writes a weight.
        take(unsafe { slice::from_raw_parts(memory.as_ptr().cast(), memory.len()) })
    }
}

/// Read straight into MLX's buffer: asking the host would map the file and hold the bytes twice.
struct InFile {
    path: PathBuf,
    offset: u64,
    size: usize,
}

impl ByteSource for InFile {
    fn read(&self, bytes: &mut [u8]) -> Result<()> {
        ensure!(self.size == bytes.len(), "the external data's size does not match its shape");
        let read = File::open(&self.path).and_then(|file| file.read_exact_at(bytes, self.offset));
        read.with_context(|| {
            format!("cannot read {} bytes at {} from {:?}", self.size, self.offset, self.path)
        })
    }
}

/// # Safety
///
/// `path` must be a C string.
unsafe fn owned_path(path: *const c_char) -> PathBuf {
    // SAFETY: as documented.
    OsStr::from_bytes(unsafe { CStr::from_ptr(path) }.to_bytes()).into()
}

fn in_file(graph: *const OrtGraph, info: *const OrtValueInfo) -> Result<Option<InFile>> {
    let external =
        get!(ValueInfo_GetExternalInitializerInfo(info) -> ptr::null_mut::<OrtExternalInitializerInfo>())?;
    if external.is_null() {
        return Ok(None);
    }
    let model = get!(Graph_GetModelPath(graph) -> ptr::null::<c_char>());
    // SAFETY: the description is ours to read and release, and both paths are C strings.
    unsafe {
        let file = owned_path((api().ExternalInitializerInfo_GetFilePath)(external));
        let offset = (api().ExternalInitializerInfo_GetFileOffset)(external) as u64;
        let size = (api().ExternalInitializerInfo_GetByteSize)(external);
        (api().ReleaseExternalInitializerInfo)(external);
        let path = owned_path(model?).parent().unwrap_or(Path::new("")).join(file);
        Ok(Some(InFile { path, offset, size }))
    }
}

/// `declared` is the shape that the graph states for the value, if any.
pub(super) fn constant(
    graph: *const OrtGraph,
    info: *const OrtValueInfo,
    dtype: DType,
    declared: Option<Shape>,
    callback: Weak<()>,
) -> Result<Constant> {
    if let (Some(file), Some(shape)) = (in_file(graph, info)?, declared)
        && shape::element_count(&shape).is_ok_and(|count| dtype.packed_size(count) == file.size)
    {
        return Ok(Constant { dtype, shape, source: Box::new(file) });
    }
    let value = get!(ValueInfo_GetInitializerValue(info) -> ptr::null::<OrtValue>())?;
    // SAFETY: the value lives as long as the graph, and only its shape is kept here.
    let shape = unsafe { tensor(value) }?.shape;
    Ok(Constant { dtype, shape, source: Box::new(InHost { value, callback }) })
}

impl super::Context {
    /// An input as a weight, which can be read while `call` is alive. That must end before the run does.
    pub fn constant(&self, index: usize, call: Weak<()>) -> Result<Constant> {
        let value = get!(KernelContext_GetInput(self.0, index) -> ptr::null::<OrtValue>())?;
        let input = self.input(index)?;
        Ok(Constant {
            dtype: input.dtype,
            shape: input.shape,
            source: Box::new(InHost { value, callback: call }),
        })
    }
}
