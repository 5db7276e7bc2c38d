//! The driver's result codes.

use std::ffi::{CStr, c_char, c_int};

use crate::abi::{Out, calls};

/// A `CUresult` other than success.
pub type Code = c_int;
pub type Result<T = ()> = std::result::Result<T, Code>;

macro_rules! codes {
    ($($name:ident = $code:literal, $text:literal;)*) => {
        $(pub const $name: Code = $code;)*

        /// A code's name and description.
        fn describe(code: Code) -> Option<(&'static str, &'static CStr)> {
            match code {
                0 => Some(("CUDA_SUCCESS\0", c"no error")),
                $($name => Some((concat!("CUDA_ERROR_", stringify!($name), "\0"), $text)),)*
                _ => None,
            }
        }
    };
}

codes! {
    INVALID_VALUE = 1, c"invalid argument";
    OUT_OF_MEMORY = 2, c"out of memory";
    NOT_INITIALIZED = 3, c"initialization error";
    DEINITIALIZED = 4, c"driver shutting down";
    NO_DEVICE = 100, c"no CUDA-capable device is detected";
    INVALID_DEVICE = 101, c"invalid device ordinal";
    INVALID_CONTEXT = 201, c"invalid device context";
    MAP_FAILED = 205, c"mapping of buffer object failed";
    PEER_ACCESS_UNSUPPORTED = 217, c"peer access is not supported between these two devices";
    OPERATING_SYSTEM = 304, c"an operating system call failed";
    INVALID_HANDLE = 400, c"invalid resource handle";
    ILLEGAL_STATE = 401, c"the operation cannot be performed in the present state";
    NOT_FOUND = 500, c"named symbol not found";
    NOT_READY = 600, c"device not ready";
    ILLEGAL_ADDRESS = 700, c"an illegal memory access was encountered";
    PEER_ACCESS_ALREADY_ENABLED = 704, c"peer access is already enabled";
    PEER_ACCESS_NOT_ENABLED = 705, c"peer access has not been enabled";
    CONTEXT_IS_DESTROYED = 709, c"context is destroyed";
    HOST_MEMORY_ALREADY_REGISTERED = 712, c"the memory range is already registered";
    HOST_MEMORY_NOT_REGISTERED = 713, c"the memory range is not registered";
    NOT_PERMITTED = 800, c"operation not permitted";
    NOT_SUPPORTED = 801, c"operation not supported";
    STREAM_CAPTURE_UNSUPPORTED = 900, c"operation not permitted when stream is capturing";
    STREAM_CAPTURE_INVALIDATED = 901, c"operation failed due to a previous error during capture";
    STREAM_CAPTURE_MERGE = 902, c"operation would merge separate captures";
    STREAM_CAPTURE_UNMATCHED = 903, c"the capture did not begin in this stream";
    STREAM_CAPTURE_UNJOINED = 904, c"capturing stream has unjoined work";
    STREAM_CAPTURE_ISOLATION = 905, c"dependency created on uncaptured work in another stream";
    STREAM_CAPTURE_IMPLICIT = 906, c"the legacy stream would depend on a capturing stream";
    CAPTURED_EVENT = 907, c"the event was last recorded in a capturing stream";
    STREAM_CAPTURE_WRONG_THREAD = 908, c"the capture began in another thread";
    GRAPH_EXEC_UPDATE_FAILURE = 910, c"the graph differs in a way that no update allows";
    UNKNOWN = 999, c"unknown error";
}

/// Fails with `code` unless `condition` holds.
pub fn require(condition: bool, code: Code) -> Result {
    if condition { Ok(()) } else { Err(code) }
}

fn answer(out: Out<*const c_char>, text: Option<*const c_char>) -> Result {
    out.set(text.unwrap_or_default())?;
    require(text.is_some(), INVALID_VALUE)
}

calls! {
    stateless;
    [cuGetErrorName since 6000] (code: Code, name: Out<*const c_char>) |_| {
        answer(name, describe(code).map(|(name, _)| name.as_ptr().cast()))
    }
    [cuGetErrorString since 6000] (code: Code, text: Out<*const c_char>) |_| {
        answer(text, describe(code).map(|(_, text)| text.as_ptr()))
    }
}
