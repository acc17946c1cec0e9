"""The formats against the code and the files that define them."""

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import DATA, distance, normal, same, wide

import kernlet
from kernlet import Encoding, Quantized

IN_THE_GGUF_PACKAGE = {
    each["gguf"]["name"]: name
    for name, each in kernlet.formats().items()
    if each["gguf"] and name not in ("q1_0", "q2_0")
}


def random_blocks(format, count):
    facts = kernlet.formats()[format]
    blocks = np.random.default_rng(1).integers(0, 256, (count, facts["gguf"]["block_bytes"]), dtype="uint8")
    return blocks, Quantized(Encoding(format), (count, facts["column_multiple"]), "float32", {"codes": blocks.ravel()})


def same_bits(got, wanted):
    same(got, wanted)
    same(np.signbit(got) & ~np.isnan(got), np.signbit(wanted) & ~np.isnan(wanted))


def as_bytes(tensor):
    return tensor.flatten().view(torch.uint8)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", IN_THE_GGUF_PACKAGE)
def test_random_blocks_decode_as_in_the_gguf_package(name):
    """There are enough to reach every point of every grid."""
    blocks, q = random_blocks(IN_THE_GGUF_PACKAGE[name], 1500)
    same_bits(kernlet.dequantize(q), gguf.dequantize(blocks, gguf.GGMLQuantizationType[name]))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("format", "levels"), [("q1_0", [-1, 1]), ("q2_0", [-1, 0, 1, 2])])
def test_q1_0_and_q2_0_are_a_scale_and_a_stream_of_bits(format, levels):
    blocks, q = random_blocks(format, 200)
    bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").reshape(*q.shape, -1)
    codes = bits @ 2 ** np.arange(bits.shape[-1])
    same_bits(kernlet.dequantize(q), blocks[:, :2].copy().view("float16") * np.array(levels, "float32")[codes])


def test_nvfp4_has_the_bytes_of_modelopt():
    layer = load_file(DATA / "nvfp4/layer.safetensors")
    q = kernlet.quantize(layer["original"], "nvfp4")
    for ours, theirs in (("scale_scales", "weight_scale_2"), ("scales", "weight_scale"), ("codes", "weight")):
        same(q.parts[ours], as_bytes(layer[f"modelopt.{theirs}"]))


def test_nvfp4_decodes_as_compressed_tensors_does():
    layer = {
        name.removeprefix("compressed."): each for name, each in load_file(DATA / "nvfp4/layer.safetensors").items()
    }
    parts = {
        "codes": layer["weight_packed"],
        "scales": layer["weight_scale"],
        "scale_scales": 1 / layer["weight_global_scale"],
    }
    q = Quantized(
        Encoding("nvfp4"),
        tuple(layer["decoded"].shape),
        "bfloat16",
        {name: as_bytes(each) for name, each in parts.items()},
    )
    same(kernlet.dequantize(q), layer["decoded"])


def test_each_expert_may_have_its_own_global_scale():
    w = normal(3, 4, 48) * np.array([1e-6, 1, 1e6], "float32")[:, None, None]
    together = kernlet.dequantize(kernlet.quantize(w, "nvfp4", block_rows=4))
    same(together, np.stack([kernlet.dequantize(kernlet.quantize(each, "nvfp4")) for each in w]))
    assert distance(together[0], w[0]) < 0.12


@pytest.mark.parametrize("blocks", [(1, 32), (128, 128)])
def test_mxfp8_is_e4m3_times_the_least_power_of_two_that_holds_the_block(blocks):
    w = torch.tensor(normal(256, 256) * 10 ** normal(256, 1, seed=1))
    q = kernlet.quantize(w, "mxfp8", block_rows=blocks[0], block_size=blocks[1])
    tiles = w.view(-1, blocks[0], 256 // blocks[1], blocks[1])
    scales = (tiles.abs().amax((1, 3), keepdim=True).double() / 448).log2().ceil().exp2().float()
    same(q.parts["scales"].view(torch.float8_e8m0fnu).float(), scales.flatten())
    same(kernlet.dequantize(q), ((tiles / scales).to(torch.float8_e4m3fn).float() * scales).view_as(w))


@pytest.mark.parametrize("bits", [2, 3])
def test_a_row_of_small_integers_is_one_stream_of_bits(bits):
    w = normal(5, 70)
    q = kernlet.quantize(w, f"int{bits}_grouped", block_size=32, zero_points=True, scale_dtype="float32")
    codes = np.unpackbits(q.parts["codes"], bitorder="little").reshape(5, 3, 32, bits) @ 2 ** np.arange(bits)
    scales, zeros = q.parts["scales"].view("float32").reshape(5, 3, 1), q.parts["zeros"].reshape(5, 3, 1)
    same(kernlet.dequantize(q), ((codes - zeros).astype("float32") * scales).reshape(5, -1)[:, :70])
    steps = np.broadcast_to(scales, codes.shape).reshape(5, -1)[:, :70]
    assert np.all(np.abs(wide(kernlet.dequantize(q)) - w) <= 0.5001 * steps)
