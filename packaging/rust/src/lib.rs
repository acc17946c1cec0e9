//! Multi-scalar multiplication on BN254, BLS12-381 and BLS12-377, through kernlet's msm add-on.
//!
//! Operands are in host memory, and every call blocks. Nothing here runs in constant time.

mod ffi;
mod operands;

use std::ffi::{CStr, CString};
use std::os::raw::c_void;
use std::{fmt, mem, ptr};

use operands::tensor_of;
pub use operands::{Checks, Curve, Encoding, Group, Points, Prepared, ScalarEncoding, Scalars};

/// A status of the C API, with the message that names its cause.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    pub status: i32,
    pub message: String,
}

impl Error {
    pub const INVALID: i32 = 1;
    pub const BAD_DATA: i32 = 5;

    fn invalid(message: String) -> Self {
        Self { status: Self::INVALID, message }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

pub type Result<T> = std::result::Result<T, Error>;

fn check(status: i32) -> Result<()> {
    if status == 0 {
        return Ok(());
    }
    // SAFETY: the text is this thread's, and lasts until its next call.
    let message = unsafe { CStr::from_ptr(ffi::kl_last_error()) }.to_string_lossy().into_owned();
    Err(Error { status, message })
}

/// A device and its memory limit. Threads may share one.
pub struct Context(*mut c_void);

// SAFETY: every function of the C API but kl_context_destroy is thread-safe.
unsafe impl Send for Context {}
unsafe impl Sync for Context {}

impl Context {
    /// On the best device, unless `KERNLET_DEVICE` names one, and under `KERNLET_MEMORY_LIMIT` if that is set.
    pub fn new() -> Result<Self> {
        Self::with_options("", "")
    }

    /// Such as `"cuda:1"` and `"64MiB"`. An empty one is left to its variable.
    pub fn with_options(device: &str, memory_limit: &str) -> Result<Self> {
        let text = |value: &str| CString::new(value).map_err(|_| Error::invalid(format!("{value:?} holds a NUL")));
        let (device, memory_limit) = (text(device)?, text(memory_limit)?);
        let mut context = ptr::null_mut();
        // SAFETY: zero is each option's default, and the texts outlive the call.
        check(unsafe {
            let options = ffi::ContextOptions {
                size: mem::size_of::<ffi::ContextOptions>() as u32,
                device: device.as_ptr(),
                memory_limit: memory_limit.as_ptr(),
                ..mem::zeroed()
            };
            ffi::kl_context_create(&options, &mut context)
        })?;
        Ok(Self(context))
    }

    /// The sum of each scalar times its point.
    pub fn msm(&self, scalars: Scalars, points: Points, output: Encoding) -> Result<Vec<u8>> {
        Ok(self.msm_batch(1, scalars, points, output)?.remove(0))
    }

    /// `batch` sums, whose scalars follow each other. So do their points, unless there are only those of one.
    pub fn msm_batch(&self, batch: usize, scalars: Scalars, points: Points, output: Encoding) -> Result<Vec<Vec<u8>>> {
        let count = scalars.records.count;
        let terms = count.checked_div(batch).unwrap_or(points.len());
        if terms * batch != count || (points.len() != terms && points.len() != count) {
            return Err(Error::invalid(format!(
                "there are {count} scalars in {batch} sums, and {} points",
                points.len()
            )));
        }
        let rows = if points.len() == terms { 1 } else { batch };
        let inputs = [scalars.records.tensor(&[batch, terms]), points.records.tensor(&[points.copies, rows, terms])];
        let options = ffi::MsmOptions { scalars: scalars.encoding as i32, ..options_for(&points, output.number()) };
        let width = points.group.point_bytes(output);
        Ok(self.run(b"msm.sum\0", inputs.into(), &options, &[batch], width)?.chunks(width).map(Vec::from).collect())
    }

    /// Checks points, and gives them in another encoding, one after another.
    pub fn convert(&self, points: Points, output: Encoding) -> Result<Vec<u8>> {
        self.convert_to(points, output.number(), 1, points.group.point_bytes(output))
    }

    /// Checks points once, and stores multiples of them that make sums faster, in at most `budget` bytes.
    pub fn prepare(&self, points: Points, budget: usize) -> Result<Prepared> {
        let width = points.group.point_bytes(Encoding::Montgomery);
        let copy = points.len() * width;
        if budget < copy {
            return Err(Error::invalid(format!("budget is {budget} bytes, and one copy of the points takes {copy}")));
        }
        let bits = ((usize::BITS - points.len().leading_zeros()).clamp(9, 23) - 1) as usize; // As in kl_msm_copies.
        let copies = budget.checked_div(copy).unwrap_or(1).min((256 + bits) / bits);
        Ok(Prepared { table: self.convert_to(points, ffi::MSM_PREPARED, copies, width)?, group: points.group, copies })
    }

    /// Each scalar times the group's generator, as [`Encoding::Montgomery`].
    pub fn generate(&self, scalars: Scalars, group: Group) -> Result<Vec<u8>> {
        let shape = [scalars.records.count];
        let options = ffi::MsmOptions { scalars: scalars.encoding as i32, ..options_of(group) };
        let width = group.point_bytes(Encoding::Montgomery);
        self.run(b"msm.generate\0", vec![scalars.records.tensor(&shape)], &options, &shape, width)
    }

    fn convert_to(&self, points: Points, output: i32, copies: usize, width: usize) -> Result<Vec<u8>> {
        let input = points.records.tensor(&[points.copies, 1, points.len()]);
        self.run(b"msm.convert\0", vec![input], &options_for(&points, output), &[copies, 1, points.len()], width)
    }

    fn run(
        &self,
        operation: &[u8],
        mut operands: Vec<ffi::Tensor>,
        options: &ffi::MsmOptions,
        shape: &[usize],
        width: usize,
    ) -> Result<Vec<u8>> {
        let mut output =
            vec![0; shape.iter().try_fold(width, |all, &each| all.checked_mul(each)).expect("it fits memory")];
        operands.push(tensor_of(output.as_mut_ptr(), shape, width, width));
        let (name, count) = (operation.as_ptr().cast(), operands.len() as i64);
        // SAFETY: each tensor lies within memory that is borrowed or owned here, and a call with host operands blocks.
        check(unsafe { ffi::kl_run(self.0, name, count, operands.as_ptr(), options, ptr::null()) })?;
        Ok(output)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: no call is using it.
        unsafe { ffi::kl_context_destroy(self.0) };
    }
}

fn options_of(group: Group) -> ffi::MsmOptions {
    ffi::MsmOptions {
        size: mem::size_of::<ffi::MsmOptions>() as u32,
        flags: if let Group::G2(_) = group { ffi::MSM_G2 } else { 0 },
        curve: group.curve() as i32,
        ..Default::default()
    }
}

fn options_for(points: &Points, output: i32) -> ffi::MsmOptions {
    let options = options_of(points.group);
    ffi::MsmOptions { flags: options.flags | points.checks as u32, points: points.encoding, output, ..options }
}
