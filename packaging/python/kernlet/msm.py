"""Multi-scalar multiplication on BN254, BLS12-381 and BLS12-377. It comes with `kernlet-msm`. See docs/msm.md."""

from collections.abc import Mapping, Sequence
from ctypes import c_int32, c_int64
from dataclasses import dataclass
from operator import index
from typing import TypeVar

import numpy

from kernlet import _c as c
from kernlet._calls import Call, from_the_host
from kernlet._errors import InvalidArgumentError
from kernlet._places import HOST, Place, place_of
from kernlet._views import Array, Shape, View, bytes_of

__all__ = ["Prepared", "convert", "generate", "msm", "prepare"]

_Value = TypeVar("_Value")

# The numbers of kernlet/msm.h.
_CURVES = {"bn254": 1, "bls12-381": 2, "bls12-377": 3}
_GROUPS = {"g1": 0, "g2": 1}
_TRUSTED, _CHECK_SUBGROUP = 2, 4
_SCALAR_ENCODINGS = {"little": 0, "big": 1, "montgomery": 2}
_FLAGGED, _PREPARED, _EIP = 2, 3, 7
# Each with its length in coordinates.
_ENCODINGS = {
    "montgomery": (0, 2),
    "plain": (1, 2),
    "flagged": (_FLAGGED, 2),
    "zcash": (4, 1),
    "gnark": (5, 1),
    "arkworks": (6, 1),
    "zcash-uncompressed": (4, 2),
    "gnark-uncompressed": (5, 2),
    "arkworks-uncompressed": (6, 2),
    "eip": (_EIP, 2),
}
_OUTPUTS = _ENCODINGS | {"jacobian": (0, 3), "projective": (1, 3)}
_SCALAR_BYTES = 32
_INTEGERS = [name for name in c.DTYPES if "int" in name and not name.endswith("int4")]


class _Options(c.Sized):
    _fields_ = tuple((name, c_int32) for name in ("curve", "scalars", "points", "output", "window_bits", "reserved"))


@dataclass(frozen=True)
class Prepared:
    """Checked points and some of their multiples, from `prepare`. `table` is [copies, batch or 1, n, bytes]."""

    table: Array
    curve: str
    group: str


def _one_of(name: str, key: str, values: Mapping[str, _Value]) -> _Value:
    c.require(name, key, str)
    if key.lower() not in values:
        raise InvalidArgumentError(f"{name} is {key!r}; expected {', '.join(values)}")
    return values[key.lower()]


class _Call(Call):
    def __init__(self, curve: str, group: str, trusted: bool = False, check_subgroup: bool = False) -> None:
        super().__init__()
        self.options = _Options(curve=_one_of("curve", curve, _CURVES), flags=_one_of("group", group, _GROUPS))
        self.coordinate = (32 if self.options.curve == _CURVES["bn254"] else 48) * (1 + self.options.flags)
        if c.flag("trusted", trusted) and c.flag("check_subgroup", check_subgroup):
            raise InvalidArgumentError("trusted and check_subgroup are both set; expected at most one")
        self.options.flags |= _TRUSTED * trusted | _CHECK_SUBGROUP * c.flag("check_subgroup", check_subgroup)

    def form(self, name: str, encoding: str, known: Mapping[str, tuple[int, int]]) -> tuple[int, int]:
        """Returns an encoding's number, and the usual bytes of a point."""
        number, coordinates = _one_of(name, encoding, known)
        size = coordinates * self.coordinate
        if number == _EIP and self.coordinate % 48 == 0:
            size = size // 48 * 64
        return number, size + 8 * (number == _FLAGGED)

    def records(self, name: str, array: Array, size: int) -> View:
        """Views the last axis as bytes. A flat buffer of bytes is cut into records of that size."""
        view = self.view(name, array, _INTEGERS, by_rows=True)
        if len(view.shape) == 1 and view.dtype == "uint8":
            if view.shape[0] % size:
                raise InvalidArgumentError(f"{name} has {view.shape[0]} bytes; expected a multiple of {size}")
            return view._replace(shape=(view.shape[0] // size, size), strides=None)
        if len(view.shape) < 2:
            raise InvalidArgumentError(f"{name} has shape {view.shape}; expected bytes, or a row of limbs for each")
        limb = bytes_of((), view.dtype)
        strides = view.strides and (*(stride * limb for stride in view.strides[:-1]), 1)
        return view._replace(dtype="uint8", shape=(*view.shape[:-1], view.shape[-1] * limb), strides=strides)

    def points(self, points: Array, encoding: str) -> View:
        self.options.points, size = self.form("encoding", encoding, _ENCODINGS)
        return self.records("points", points, size)

    def scalars(self, scalars: Array, encoding: str, place: Place) -> View:
        self.options.scalars = _one_of("scalar_encoding", encoding, _SCALAR_ENCODINGS)
        if isinstance(scalars, list | tuple | range):
            if encoding.lower() != "little":
                raise InvalidArgumentError(f"scalar_encoding is {encoding!r}, but integers have no encoding")
            scalars = from_the_host(HOST.view("scalars", _from_integers(scalars)), place)
        return self.records("scalars", scalars, _SCALAR_BYTES)

    def finish(self, operation: str, inputs: Sequence[View], shape: Shape) -> Array:
        output = self.result(shape, "uint8")
        operands = (c.Tensor * (len(inputs) + 1))(*(each.tensor() for each in (*inputs, output)))
        self.run(
            "kl_run", f"msm.{operation}".encode(), c_int64(len(operands)), operands, self.options, lends_scratch=False
        )
        return output.array


def _from_integers(scalars: Sequence[object]) -> Array:
    numbers = numpy.array(scalars, object)
    data = bytearray()
    for place, number in enumerate(numbers.flat):
        if not hasattr(number, "__index__"):
            raise TypeError(
                f"scalar {place} is of type {type(number).__name__}; expected integers, in rows of one length"
            )
        if not 0 <= index(number) < 1 << 256:
            raise InvalidArgumentError(f"scalar {place} is negative or has more than 256 bits")
        data += index(number).to_bytes(_SCALAR_BYTES, "little")
    return numpy.frombuffer(data, "uint8").reshape(*numbers.shape, _SCALAR_BYTES)


def msm(
    scalars: Array,
    points: Array | Prepared,
    curve: str | None = None,
    *,
    group: str | None = None,
    encoding: str = "montgomery",
    scalar_encoding: str = "little",
    output: str | None = None,
    trusted: bool = False,
    check_subgroup: bool = False,
) -> Array:
    """Returns the sum of each scalar times its point, as bytes [width], or [batch, width] for a batch.

    Scalars and points are bytes, or arrays of integers whose last axis holds one of them. A bad point raises
    `BadDataError` with its index. Nothing here runs in constant time.

    Args:
        scalars: [n] or [batch, n] of them, each of 32 bytes, or a list of Python's integers.
        points: [n] for the whole batch, [batch, n], or what `prepare` returned.
        curve: "bn254", "bls12-381" or "bls12-377". Prepared points know theirs, and their group.
        group: "g1", which is the default, or "g2".
        encoding: Of the points. In memory: "montgomery", "plain" or "flagged". Serialized: "zcash", "gnark" or
            "arkworks", each also with "-uncompressed", or "eip".
        scalar_encoding: "little", "big" or "montgomery".
        output: One of the points' encodings, by default `encoding`, or "jacobian" or "projective".
        trusted: Do not check that the points are on the curve, nor that serialized ones are in the subgroup.
        check_subgroup: Check the subgroup of points that are not serialized too.
    """
    if isinstance(points, Prepared):
        if (curve or points.curve).lower() != points.curve or (group or points.group).lower() != points.group:
            raise InvalidArgumentError(f"the points were prepared for {points.curve}'s {points.group}")
        call = _Call(points.curve, points.group)
        table = call.records("points", points.table, 2 * call.coordinate)
        call.options.points, points = _PREPARED, points.table
    elif curve is None:
        raise TypeError(f"curve is missing; expected {', '.join(_CURVES)}")
    else:
        call = _Call(curve, group or "g1", trusted, check_subgroup)
        table = call.points(points, encoding)
    view = call.scalars(scalars, scalar_encoding, place_of("points", points))
    if view.shape[-2] != table.shape[-2]:
        raise InvalidArgumentError(f"there are {view.shape[-2]} scalars for {table.shape[-2]} points")
    call.options.output, width = call.form("output", output or encoding, _OUTPUTS)
    return call.finish("sum", (view, table), (*view.shape[:-2], width))


def convert(
    points: Array,
    curve: str,
    *,
    group: str = "g1",
    encoding: str = "montgomery",
    output: str = "montgomery",
    trusted: bool = False,
    check_subgroup: bool = False,
) -> Array:
    """Checks points, and returns them in another encoding, as bytes [..., n, width]. The arguments are `msm`'s."""
    call = _Call(curve, group, trusted, check_subgroup)
    view = call.points(points, encoding)
    call.options.output, width = call.form("output", output, _OUTPUTS)
    return call.finish("convert", (view,), (*view.shape[:-1], width))


def prepare(
    points: Array,
    curve: str,
    *,
    budget: int,
    group: str = "g1",
    encoding: str = "montgomery",
    trusted: bool = False,
    check_subgroup: bool = False,
) -> Prepared:
    """Checks points once, and stores multiples of them that make `msm` faster. The other arguments are `msm`'s.

    Args:
        budget: The most bytes for the table, which is on the points' device. It must hold one copy of them.
    """
    call = _Call(curve, group, trusted, check_subgroup)
    view = call.points(points, encoding)
    shape = (*view.shape[:-1], 2 * call.coordinate)
    if c.integer("budget", budget, 64) < (size := bytes_of(shape, "uint8")):
        raise InvalidArgumentError(f"budget is {budget} bytes, and one copy of the points takes {size}")
    bits = min(max(shape[-2].bit_length() - 1, 8), 22)  # As in kl_msm_copies.
    copies = min(budget // size, (256 + bits) // bits) if size else 1
    call.options.output = _PREPARED
    table = call.finish("convert", (view,), (copies, *(1,) * (3 - len(shape)), *shape))
    return Prepared(table, curve.lower(), group.lower())


def generate(scalars: Array, curve: str, *, group: str = "g1", scalar_encoding: str = "little") -> Array:
    """Returns each scalar times the group's generator, as "montgomery" bytes [..., n, width]."""
    call = _Call(curve, group)
    view = call.scalars(scalars, scalar_encoding, HOST)
    return call.finish("generate", (view,), (*view.shape[:-1], 2 * call.coordinate))
