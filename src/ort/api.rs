//! The host's function table, and statuses in both directions.

use std::ffi::{CStr, CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;
use std::sync::OnceLock;

use anyhow::{Result, anyhow};
use ort_sys::{OrtApi, OrtLogger, OrtLoggingLevel, OrtStatusPtr};

use super::{Code, Failure};
use crate::sys::ep::OrtEpApi;

/// Calls an `OrtApi` function that returns a status.
macro_rules! ort {
    ($function:ident($($argument:expr),* $(,)?)) => {
        // SAFETY: callers pass handles that the host keeps alive through the current callback, and
        // pointers that are valid for the lengths beside them.
        $crate::ort::api::check(unsafe { ($crate::ort::api::api().$function)($($argument),*) })
    };
}

/// Calls one whose last argument receives its result, which starts as `$initial`.
macro_rules! get {
    ($function:ident($($argument:expr),*) -> $initial:expr) => {{
        let mut result = $initial;
        ort!($function($($argument,)* (&raw mut result).cast())).map(|()| result)
    }};
}

/// Calls a pair of functions that count and then list an object's handles.
macro_rules! list {
    ($count:ident, $fill:ident, $object:expr) => {
        get!($count($object) -> 0usize).and_then(|count| {
            let mut handles = vec![std::ptr::null(); count];
            if count > 0 {
                ort!($fill($object, handles.as_mut_ptr(), count))?;
            }
            Ok(handles)
        })
    };
}

/// A copy of the table of the first host to load us.
pub(super) static API: OnceLock<OrtApi> = OnceLock::new();

pub(super) fn api() -> &'static OrtApi {
    API.get().expect("the factory is created first")
}

pub(super) fn ep_api() -> &'static OrtEpApi {
    // SAFETY: the host returns a static table, whose start `OrtEpApi` declares.
    unsafe { &*(api().GetEpApi)().cast() }
}

/// Copies a C string from the host. Null gives an empty string.
pub(super) fn text(string: *const c_char) -> String {
    if string.is_null() {
        return String::new();
    }
    // SAFETY: callers pass what the host just returned as a C string.
    unsafe { CStr::from_ptr(string) }.to_string_lossy().into_owned()
}

pub(super) fn c_text(string: &str) -> CString {
    CString::new(string.replace('\0', "\\0")).expect("no NUL is left")
}

pub(super) fn check(status: OrtStatusPtr) -> Result<()> {
    if status.0.is_null() {
        return Ok(());
    }
    // SAFETY: the status is ours to read and release.
    unsafe {
        let error = anyhow!(text((api().GetErrorMessage)(status.0)));
        (api().ReleaseStatus)(status.0);
        Err(error)
    }
}

/// Runs a callback's body, so that an error or a panic reaches the host as a status.
pub(super) fn status(body: impl FnOnce() -> Result<(), Failure>) -> OrtStatusPtr {
    let Failure(code, error) = match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => return OrtStatusPtr(ptr::null_mut()),
        Ok(Err(failure)) => failure,
        Err(panic) => Failure(Code::ORT_FAIL, crate::ir::panic_error(panic)),
    };
    // SAFETY: the host copies the message.
    unsafe { (api().CreateStatus)(code, c_text(&format!("MLX: {error:#}")).as_ptr()) }
}

/// Runs the body of a callback that cannot report failure.
pub(super) fn quietly(body: impl FnOnce()) {
    let _ = catch_unwind(AssertUnwindSafe(body));
}

/// A session's log in the host.
#[derive(Clone)]
pub struct Logger(pub(super) *const OrtLogger);

// SAFETY: the host's loggers take messages from any thread, and outlive the session's providers.
unsafe impl Send for Logger {}
// SAFETY: as above.
unsafe impl Sync for Logger {}

impl Logger {
    pub fn warn(&self, message: &str) {
        log::warn!("{message}");
        let level = OrtLoggingLevel::ORT_LOGGING_LEVEL_WARNING;
        let place = c"ort-mlx".as_ptr();
        let _ = ort!(Logger_LogMessage(self.0, level, c_text(message).as_ptr(), place, 0, place));
    }
}
