from pathlib import Path

import numpy as np
import pytest
import torch
import xarray as xr
import zarr
from support import command, normal, same, wide

import kernlet
from kernlet.codecs import numcodecs as format_2
from kernlet.codecs import zarr as format_3

FROZEN = Path(__file__).parents[1] / "data" / "streams"


def field(*shape, dtype="float32"):
    waves = (np.sin(along / (7 + 3 * axis)) for axis, along in enumerate(np.indices(shape)))
    return (280 + 10 * np.prod([1.5 + each for each in waves], axis=0) + 0.01 * normal(*shape)).astype(dtype)


@pytest.mark.parametrize("shape", [(20, 50, 70), (3, 1, 65, 1, 130), (90, 1100), (5000, 17), (60001,)])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_high_level_gives_the_same_values_in_fewer_bytes(shape, dtype, own):
    x = field(*shape, dtype=dtype)
    x.flat[1000:3000], x.flat[77], x.flat[78] = -999, np.nan, np.inf
    fast, high = (kernlet.compress(own(x), abs=0.05, fill=-999, level=level) for level in ("fast", "high"))
    assert len(high) < 0.9 * len(fast)
    same(wide(kernlet.decompress(high)), wide(kernlet.decompress(fast)))


@pytest.mark.parametrize("bound", [0, 1e-6, 0.5])
@pytest.mark.parametrize(
    "x", [np.zeros((40, 900)), np.full(70000, 3.3), normal(9, 40, 40), np.arange(50000.0), np.eye(300), np.ones(1)],
    ids=["zeros", "constant", "noise", "ramp", "sparse", "one"],
)  # fmt: skip
def test_the_high_level_is_never_larger(x, bound):
    high = kernlet.compress(x, abs=bound, level="high")
    assert len(high) <= len(kernlet.compress(x, abs=bound))
    assert np.abs(kernlet.decompress(high) - x).max() <= bound


@pytest.mark.parametrize("level", ["fast", "high"])
@pytest.mark.parametrize("box", [np.s_[3], np.s_[2:19, 30:40, 5:], np.s_[..., -1], np.s_[4, 5, 6], np.s_[:, 9:9]])
def test_a_box_is_that_part_of_the_whole(level, box, own):
    packed = kernlet.compress(own(field(20, 50, 70)), rel=1e-3, level=level)
    same(wide(kernlet.decompress(packed, box=box)), np.asarray(wide(kernlet.decompress(packed))[box]))


@pytest.mark.parametrize("level", ["fast", "high"])
def test_a_box_needs_only_its_own_bytes(level):
    packed = kernlet.compress(field(40, 64, 64), rel=1e-3, level=level)
    wanted = kernlet.decompress(packed)[:3, :9]
    packed[-9] ^= 1
    same(kernlet.decompress(packed, box=np.s_[:3, :9]), wanted)
    with pytest.raises(kernlet.BadDataError, match="damaged"):
        kernlet.decompress(packed)
    with pytest.raises(kernlet.InvalidArgumentError, match="does not fit"):
        kernlet.decompress(packed, box=np.s_[40])


@pytest.mark.parametrize("library", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_the_bound_of_complex_values_holds_for_the_modulus(dtype, library):
    x = (field(40, 300) + 1j * field(300, 40).T).astype(dtype)
    x[0, 0] = complex(1, np.inf)
    packed = kernlet.compress(library(x), abs=0.1, level="high")
    assert kernlet.stream_info(packed)[:3] == (x.shape, dtype, pytest.approx(0.1))
    back = np.asarray(kernlet.decompress(packed))
    assert back.dtype == dtype
    assert 0.08 < np.abs(back[1:] - x[1:]).max() <= 0.1
    assert abs(back[0, 0].real - 1) <= 0.1
    assert back[0, 0].imag == np.inf
    assert np.array_equal(kernlet.decompress(packed, box=np.s_[3, 5:9]), back[3, 5:9])
    assert np.array_equal(kernlet.decompress(packed, start=7, stop=900), back.ravel()[7:900])


def test_a_data_array_brings_its_marker():
    x = field(30, 40)
    x[:5] = -999.25
    packed = kernlet.compress(xr.DataArray(x, attrs={"missing_value": -999.25}), rel=1e-3)
    assert kernlet.stream_info(packed).bound == pytest.approx(1e-3 * np.ptp(x[5:]))
    same(kernlet.decompress(packed)[:5], x[:5])


@pytest.mark.parametrize(
    ("dtype", "ratio"),
    [(torch.bfloat16, 1.49), (torch.float16, 1.16), (torch.float8_e4m3fn, 1.18), (torch.float8_e5m2, 1.38)],
)
def test_weights_come_back_bit_for_bit(dtype, ratio, device):
    x = torch.from_numpy(normal(300, 1000)).to(device, dtype)
    packed = kernlet.compress(x, abs=0, level="high")
    assert x.nbytes / len(packed) > ratio
    assert torch.equal(kernlet.decompress(packed).view(torch.uint8), x.view(torch.uint8))


def test_many_arrays_give_their_own_streams(own):
    arrays = [own(each) for each in (field(9, 1000), field(5), field(70, 300, dtype="float16"))]
    streams = kernlet.compress_many(arrays, rel=1e-3)
    for x, stream, back in zip(arrays, streams, kernlet.decompress_many(streams), strict=True):
        same(stream, kernlet.compress(x, rel=1e-3))
        same(back, kernlet.decompress(stream))


def test_the_codecs_store_their_level(tmp_path):
    x = field(20, 50, 70)
    assert format_2.KernletCodec(0.05).get_config() == {"id": "kernlet", "abs": 0.05, "fill": None}
    assert len(format_2.KernletCodec(0.05, level="high").encode(x)) < 0.9 * len(format_2.KernletCodec(0.05).encode(x))
    codec = format_3.KernletCodec(0.05, level="high")
    zarr.create_array(tmp_path, data=x, serializer=codec, compressors=None)
    assert zarr.open_array(tmp_path).serializer == codec
    assert np.abs(zarr.open_array(tmp_path)[...] - x).max() <= 0.05


@pytest.mark.parametrize("path", sorted(FROZEN.glob("*.v2")), ids=lambda path: path.name)
def test_frozen_streams_of_version_2_decode_and_are_written_again(path):
    stream = torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.uint8)
    info = kernlet.stream_info(stream)
    x = torch.frombuffer(bytearray(path.with_suffix(".values").read_bytes()), dtype=getattr(torch, info.dtype)).view(
        info.shape
    )
    assert torch.equal(kernlet.decompress(stream).view(torch.uint8), x.view(torch.uint8))
    assert torch.equal(kernlet.compress(x, abs=info.bound, fill=info.fill, level="high"), stream)


def test_the_command_writes_the_same_stream_and_decodes_parts(tmp_path):
    x = field(20, 50, 70)
    np.save(tmp_path / "x.npy", x)
    command("compress", tmp_path / "x.npy", tmp_path / "x.klz", "--rel", "1e-3", "--level", "high")
    packed = kernlet.compress(x, rel=1e-3, level="high")
    assert (tmp_path / "x.klz").read_bytes() == bytes(packed)
    whole = kernlet.decompress(packed)
    parts = {(): whole, ("--range", "5:9000"): whole.ravel()[5:9000], ("--box", "3:5,:,60:"): whole[3:5, :, 60:]}
    for arguments, wanted in parts.items():
        command("decompress", tmp_path / "x.klz", tmp_path / "y.npy", "--force", *arguments)
        same(np.load(tmp_path / "y.npy"), wanted)
