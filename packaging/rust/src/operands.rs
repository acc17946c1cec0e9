//! Views of the caller's scalars and points. They borrow the memory as it is.

use std::marker::PhantomData;
use std::mem::size_of;

use crate::{ffi, Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Curve {
    Bn254 = 1,
    Bls12_381 = 2,
    Bls12_377 = 3,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Group {
    G1(Curve),
    G2(Curve),
}

impl Group {
    pub(crate) fn curve(self) -> Curve {
        let (Group::G1(curve) | Group::G2(curve)) = self;
        curve
    }

    /// The bytes of one point.
    pub fn point_bytes(self, encoding: Encoding) -> usize {
        let number = match (self.curve(), encoding) {
            (Curve::Bn254, _) => 32,
            (_, Encoding::Eip) => 64,
            _ => 48,
        };
        let coordinate = if let Group::G2(_) = self { 2 * number } else { number };
        match encoding {
            Encoding::Zcash | Encoding::Gnark | Encoding::Arkworks => coordinate,
            Encoding::Flagged => 2 * coordinate + 1,
            Encoding::Jacobian | Encoding::Projective => 3 * coordinate,
            _ => 2 * coordinate,
        }
    }
}

/// Of a point. `kernlet/msm.h` gives the layouts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    /// In memory, as gnark, blst and arkworks from 0.6 hold one.
    Montgomery,
    /// As ICICLE does.
    Plain,
    /// As arkworks does up to 0.5.
    Flagged,
    /// Only for outputs: X, Y and Z in Montgomery's form.
    Jacobian,
    /// The same, as plain numbers.
    Projective,
    Zcash,
    ZcashUncompressed,
    Gnark,
    GnarkUncompressed,
    Arkworks,
    ArkworksUncompressed,
    Eip,
}

impl Encoding {
    pub(crate) fn number(self) -> i32 {
        match self {
            Encoding::Montgomery | Encoding::Jacobian => 0,
            Encoding::Plain | Encoding::Projective => 1,
            Encoding::Flagged => 2,
            Encoding::Zcash | Encoding::ZcashUncompressed => 4,
            Encoding::Gnark | Encoding::GnarkUncompressed => 5,
            Encoding::Arkworks | Encoding::ArkworksUncompressed => 6,
            Encoding::Eip => 7,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScalarEncoding {
    LittleEndian = 0,
    BigEndian = 1,
    Montgomery = 2,
}

/// What is checked of each point.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Checks {
    /// That it is on the curve, and in the subgroup if it is serialized.
    Usual = 0,
    Trusted = 2,
    /// Both, whatever its encoding.
    Subgroup = 4,
}

/// `count` records of `width` bytes, `stride` apart. Only C reads them, so they may have padding.
#[derive(Clone, Copy)]
pub(crate) struct Records<'a> {
    data: *const u8,
    pub count: usize,
    pub width: usize,
    stride: usize,
    borrow: PhantomData<&'a [u8]>,
}

impl<'a> Records<'a> {
    /// A slice of `u8` is cut into records. Any other has one at the start of each element.
    pub fn of<T: Copy>(name: &str, values: &'a [T], width: usize) -> Result<Self> {
        let (count, stride) = match size_of::<T>() {
            1 if values.len() % width == 0 => (values.len() / width, width),
            1 => {
                return Err(Error::invalid(format!(
                    "{name} has {} bytes; expected a multiple of {width}",
                    values.len()
                )))
            }
            size if size >= width && size < width + 16 => (values.len(), size),
            size => return Err(Error::invalid(format!("an element of {name} has {size} bytes; expected {width}"))),
        };
        Ok(Self { data: values.as_ptr().cast(), count, width, stride, borrow: PhantomData })
    }

    /// `shape` is that of the records, and its product must be their count.
    pub fn tensor(&self, shape: &[usize]) -> ffi::Tensor {
        assert_eq!(shape.iter().product::<usize>(), self.count);
        tensor_of(self.data as *mut u8, shape, self.width, self.stride)
    }
}

pub(crate) fn tensor_of(data: *mut u8, shape: &[usize], width: usize, mut stride: usize) -> ffi::Tensor {
    let mut tensor = ffi::Tensor {
        data: data.cast(),
        device: ffi::CPU,
        device_id: 0,
        dtype: ffi::U8,
        rank: shape.len() as i16 + 1,
        strided: 1,
        shape: [width as i64; 8],
        strides: [1; 8],
    };
    for (axis, &length) in shape.iter().enumerate().rev() {
        tensor.shape[axis] = length as i64;
        tensor.strides[axis] = stride as i64;
        stride *= length;
    }
    tensor
}

#[derive(Clone, Copy)]
pub struct Scalars<'a> {
    pub(crate) records: Records<'a>,
    pub(crate) encoding: ScalarEncoding,
}

impl<'a> Scalars<'a> {
    /// From bytes, or from values of 32 bytes such as `[u64; 4]` or arkworks' `Fr`.
    pub fn new<T: Copy>(values: &'a [T], encoding: ScalarEncoding) -> Result<Self> {
        Ok(Self { records: Records::of("scalars", values, 32)?, encoding })
    }
}

#[derive(Clone, Copy)]
pub struct Points<'a> {
    pub(crate) records: Records<'a>,
    pub(crate) group: Group,
    pub(crate) encoding: i32,
    pub(crate) copies: usize,
    pub(crate) checks: Checks,
}

impl<'a> Points<'a> {
    /// From bytes, or from structs such as arkworks' `G1Affine`.
    pub fn new<T: Copy>(values: &'a [T], group: Group, encoding: Encoding) -> Result<Self> {
        let records = Records::of("points", values, group.point_bytes(encoding))?;
        Ok(Self { records, group, encoding: encoding.number(), copies: 1, checks: Checks::Usual })
    }

    pub fn with_checks(self, checks: Checks) -> Self {
        Self { checks, ..self }
    }

    pub fn len(&self) -> usize {
        self.records.count / self.copies
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

/// Checked points with some of their multiples, from [`Context::prepare`](crate::Context::prepare).
pub struct Prepared {
    pub(crate) table: Vec<u8>,
    pub(crate) group: Group,
    pub(crate) copies: usize,
}

impl Prepared {
    pub fn points(&self) -> Points<'_> {
        let points = Points::new(&self.table, self.group, Encoding::Montgomery).expect("the table holds whole points");
        Points { encoding: ffi::MSM_PREPARED, copies: self.copies, ..points }
    }
}
