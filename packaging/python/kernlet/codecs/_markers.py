"""Finds the values that may mark missing data in a chunk.

No codec is told xarray's _FillValue or missing_value, and a compressor of format 2 is not told Zarr's fill value
either. So every value that could be one is treated as one. A wrong guess costs a few bytes.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy

from kernlet._views import Array

_ENDS = 2  # Two values at each end of the range are candidates, since _FillValue and missing_value may differ.
_MOST_DIGITS = 5
_MOST_FREQUENT = 4
_MOST_ROUND = 16  # More round values than this mean that the data itself is rounded.
_FEW = 1 / 64  # The share of a chunk that may be stored as exceptions for 0's sake.


class Markers(NamedTuple):
    exact: Array  # These must come back as they are.
    reserved: Array  # No other value may come back as one of these.
    known: Array  # The declared and the customary ones, whether the chunk has them or not.
    fill: float | None  # The marker that saves most bytes as the stream's fill value.


@cache
def _customary() -> Array:
    runs = [float(digit * count) for digit in "789" for count in range(2, 11)]
    nines = [float(f"{'9' * whole}.{'9' * decimals}") for whole in range(1, 8) for decimals in range(5)]
    limits = [2.0**bits - less for bits in (7, 8, 15, 16, 31, 32) for less in (0, 1)]
    powers = [float(f"1e{exponent}") for exponent in range(39)]
    netcdf = [9.969209968386869e36, 9.96921e36]
    return numpy.outer([0.0, *runs, *nines, *limits, *powers, *netcdf], [1, -1]).ravel()


def _wide(values: Array) -> Array:
    """Widens float16 to float32, which the compressor computes in and NumPy is faster with."""
    return values.astype(numpy.promote_types(values.dtype, "float32"), copy=False)


def is_among(values: Array, markers: Array) -> Array:
    return numpy.isin(_wide(values), _wide(markers))


def _odd_ends(distinct: Array, counts: Array) -> Array:
    """Returns the extreme values, except those that look measured: unique, near the rest, and with many digits."""
    if len(distinct) <= 2 * _ENDS:
        return distinct
    low, high = float(distinct[_ENDS]), float(distinct[-1 - _ENDS])
    margin = high / 4 - low / 4

    def is_odd(index: int) -> bool:
        value = distinct[index]
        is_short = distinct.dtype.type(f"{value:.{_MOST_DIGITS}g}") == value
        return bool(counts[index] > 1 or is_short or not low - margin <= float(value) <= high + margin)

    return distinct[[index for index in range(-_ENDS, _ENDS) if is_odd(index)]]


def _round(distinct: Array) -> Array:
    """Returns the values that have at most one decimal, if there are few of them."""
    found = distinct[(numpy.rint(_wide(distinct) * 10) / 10).astype(distinct.dtype, copy=False) == distinct]
    return found if len(found) <= _MOST_ROUND else found[:0]


def _frequent(distinct: Array, counts: Array, step: float) -> Array:
    """Returns the unusually frequent values, except multiples of the step, which fill any rewritten chunk."""
    repeated, counts = distinct[counts > 1], counts[counts > 1]
    real = _wide(repeated).dtype
    is_changed = numpy.rint(repeated.astype("float64") / step).astype(real) * real.type(step) != repeated
    repeated, counts = repeated[is_changed], counts[is_changed]
    usual = numpy.partition(counts, -1 - _MOST_FREQUENT)[-1 - _MOST_FREQUENT] if len(counts) > _MOST_FREQUENT else 1
    return repeated[counts > 2 * usual]


def _ranked(values: Array) -> tuple[Array, Array]:
    """Returns the distinct finite values in rising order, and how many values lie before each and before the end."""
    ordered = numpy.sort(_wide(values))  # NaN comes last.
    infinity = ordered.dtype.type("inf")
    ordered = ordered[ordered.searchsorted(-infinity, "right") : ordered.searchsorted(infinity, "left")]
    is_first = numpy.ones(len(ordered) + 1, bool)
    is_first[1:-1] = ordered[1:] != ordered[:-1]
    before = numpy.flatnonzero(is_first)
    return ordered[before[:-1]].astype(values.dtype, copy=False), before


@numpy.errstate(over="ignore", under="ignore")
def find_markers(values: Array, declared: Sequence[float], step: float) -> Markers:
    """Finds a chunk's possible markers. `step` is the stream's quantization step, and is not 0."""
    distinct, before = _ranked(values)
    counts = numpy.diff(before)
    known = numpy.concatenate([numpy.array(declared, "float64"), _customary()]).astype(values.dtype)
    known = known[numpy.isfinite(known)]
    reserved = numpy.unique(numpy.concatenate([known, _odd_ends(distinct, counts), _round(distinct)]))
    markers = numpy.union1d(reserved, _frequent(distinct, counts, step))

    def count_within(distance: float) -> Array:
        low, high = ((markers.astype("float64") + each).astype(values.dtype) for each in (-distance, distance))
        return before[distinct.searchsorted(high, "right")] - before[distinct.searchsorted(low, "left")]

    own, near = count_within(0), count_within(step)
    # As the fill value, a marker turns the values that would become it into exceptions, and 0 can have many of those.
    gains = numpy.where((markers != 0) & (near - own <= _FEW * values.size), own, 0)
    fill = None
    if gains.any():
        fill = float(markers[numpy.lexsort((numpy.abs(markers), gains))[-1]])
    elif near[markers == 0].sum() <= _FEW * values.size:
        fill = 0.0
    return Markers(markers[own > 0], numpy.intersect1d(reserved, markers[near > own]), known, fill)
