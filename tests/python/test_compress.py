import numpy as np
import pytest
import torch
from support import DATA, command, normal, same, wide

import kernlet

FIELD = np.cumsum(normal(5, 4000), axis=1)


@pytest.mark.parametrize(
    ("bound", "limit"),
    [({"abs": 0.05}, 0.05), ({"rel": 1e-3}, 1e-3 * np.ptp(FIELD)), ({"rms": 1e-2}, 1e-2 * np.sqrt((FIELD**2).mean()))],
)
def test_each_kind_of_bound_holds_and_is_used(bound, limit, own):
    packed = kernlet.compress(own(FIELD), **bound)
    info = kernlet.stream_info(packed)
    assert info == (FIELD.shape, "float32", pytest.approx(limit, rel=1e-4), None, len(packed))
    assert limit / 2 < np.abs(wide(kernlet.decompress(packed)) - FIELD).max() <= info.bound
    assert len(packed) < FIELD.nbytes / 4
    same(kernlet.decompress(packed, start=9000, stop=9100), wide(kernlet.decompress(packed)).ravel()[9000:9100])
    assert kernlet.decompress(packed, start=FIELD.size).shape == (0,)


@pytest.mark.parametrize("bound", [{"rel": 1e-3}, {"rms": 1e-3}])
def test_a_fill_value_that_misses_the_marker_does_not_wipe_the_field(bound, own):
    field = np.where(FIELD > 60, np.float32(9.96921e36), FIELD)
    with pytest.raises(kernlet.InvalidArgumentError, match=r"no value of a is the fill value.*9\.9692"):
        kernlet.compress(own(field), fill=9.97e36, **bound)
    for values in (field, FIELD):  # A part of a field may have no missing value.
        back = kernlet.decompress(kernlet.compress(own(values), fill=9.96921e36, **bound))
        assert np.abs(wide(back) - values).max() < 0.5


def test_streams_pass_to_and_from_the_command(tmp_path):
    np.save(tmp_path / "a.npy", FIELD)
    command("compress", tmp_path / "a.npy", tmp_path / "a.klz", "--abs", 0.01, "--fill", -999)
    assert bytes(kernlet.compress(FIELD, abs=0.01, fill=-999)) == (tmp_path / "a.klz").read_bytes()
    assert kernlet.stream_info((tmp_path / "a.klz").read_bytes()).fill == -999


def test_bfloat16_goes_to_any_library(device):
    stream = (DATA / "streams/bf16.lossless.v1").read_bytes()
    bits = np.fromfile(DATA / "streams/original.bf16", "int16").reshape(3, 5000)
    values = kernlet.decompress(stream, like=device)
    assert (values.dtype, values.device.type) == (torch.bfloat16, device)
    same(values.view(torch.int16), bits)
    same(kernlet.decompress(kernlet.compress(values, abs=0), like=bits).view("int32") >> 16, bits)


@pytest.mark.parametrize("bound", [{}, {"abs": 1, "rel": 1}, {"abs": -1}, {"rel": np.nan}, {"abs": "1"}])
def test_bad_bounds(bound):
    with pytest.raises((TypeError, ValueError), match=r"abs|rel"):
        kernlet.compress(FIELD, **bound)


def test_bad_streams_and_ranges(own):
    packed = kernlet.compress(FIELD, abs=0.01)
    damaged = packed.copy()
    damaged[len(packed) // 2] ^= 1
    for bad in (packed[:0], packed[:50], packed[:-1], packed[1:], damaged):
        with pytest.raises(kernlet.BadDataError):
            kernlet.decompress(own(bad))
    for limits in ({"start": -1}, {"stop": FIELD.size + 1}, {"start": 2, "stop": 1}):
        with pytest.raises(ValueError, match="expected a range"):
            kernlet.decompress(own(packed), **limits)
