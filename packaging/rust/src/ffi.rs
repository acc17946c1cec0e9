//! The part of kernlet's C API that the crate calls, named as in its headers.

use std::os::raw::{c_char, c_void};

pub const CPU: i32 = 1;
pub const U8: i32 = 0x10801;
pub const MSM_G2: u32 = 1;
pub const MSM_PREPARED: i32 = 3;

#[repr(C)]
pub struct Tensor {
    pub data: *mut c_void,
    pub device: i32,
    pub device_id: i32,
    pub dtype: i32,
    pub rank: i16,
    pub strided: i16,
    pub shape: [i64; 8],
    pub strides: [i64; 8],
}

/// The first fields of `kl_context_options`. Its size says where it ends.
#[repr(C)]
pub struct ContextOptions {
    pub size: u32,
    pub flags: u32,
    pub device: *const c_char,
    pub plugin: *const c_char,
    pub plugin_path: *const c_char,
    pub cpu: *const c_char,
    pub threads: u32,
    pub multiprocessors: u32,
    pub memory_limit: *const c_char,
}

#[repr(C)]
#[derive(Default)]
pub struct MsmOptions {
    pub size: u32,
    pub flags: u32,
    pub curve: i32,
    pub scalars: i32,
    pub points: i32,
    pub output: i32,
    pub window_bits: i32,
    pub reserved: i32,
}

extern "C" {
    pub fn kl_last_error() -> *const c_char;
    pub fn kl_context_create(options: *const ContextOptions, context: *mut *mut c_void) -> i32;
    pub fn kl_context_destroy(context: *mut c_void) -> i32;
    pub fn kl_run(
        context: *mut c_void,
        operation: *const c_char,
        count: i64,
        operands: *const Tensor,
        options: *const MsmOptions,
        call: *const c_void,
    ) -> i32;
}
