import dataclasses
import pickle

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import DATA, distance, normal, same, wide

import kernlet

ENCODED = [name for name, facts in kernlet.formats().items() if facts["encoder"]]


@pytest.mark.parametrize("format", ENCODED)
def test_every_format_encodes_decodes_gathers_and_multiplies(format, own):
    w, x, bias = normal(24, 256), normal(2, 3, 256, seed=1), normal(24, seed=2)
    q = kernlet.quantize(own(w), format)
    decoded = wide(kernlet.dequantize(q))
    assert (q.format, q.shape) == (format, w.shape)
    coarse = {"int2_grouped": 0.56, "int3_grouped": 0.24, "q2_k": 0.28, "iq3_xxs": 0.19}
    assert 0 < distance(decoded, w) < coarse.get(format, 0.15)
    assert q.nbytes < w.nbytes / 3
    same(kernlet.gather(q, own(np.array([[5], [0]], "int32"))), decoded[[[5], [0]]])
    assert distance(kernlet.matmul(own(x), q, own(bias)), x @ decoded.T + bias) < 1e-5
    assert distance(kernlet.matmul(own(bias), q, transpose=True), bias @ decoded) < 1e-5


def test_the_bytes_are_those_of_bitsandbytes(device):
    stored = load_file(DATA / "bitsandbytes/cases_4bit.safetensors", device=device)
    q = kernlet.quantize(stored["input.main_bf16"], "nf4", block_size=128)
    same(q.parts["codes"], stored["main_bf16_nf4_b128_plain.weight"].view(-1))
    assert torch.equal(kernlet.dequantize(q), stored["main_bf16_nf4_b128_plain.dequant"])


def test_choices_reach_the_core():
    w = normal(8, 128)
    q = kernlet.quantize(w, "int4_grouped", block_size=32, scale_dtype=np.float32, zero_points=True)
    assert q.encoding == kernlet.Encoding("int4_grouped", 32, scale_dtype="float32", zero_points=True)
    assert {part: len(each) for part, each in q.parts.items()} == {"codes": 512, "scales": 128, "zeros": 32}
    assert len(kernlet.quantize(w, "fp8_e4m3", block_rows=kernlet.WHOLE).parts["scales"]) == 4
    assert "scale_offset" in kernlet.quantize(w, "nf4", nested=True).parts
    table = np.linspace(-1, 1, 256, dtype="float32")
    same(kernlet.quantize(w, "map8", table=table).parts["table"].view("float32"), table)


def test_bfloat16_reaches_numpy_only_when_asked_for():
    q = kernlet.quantize(torch.randn(4, 64).bfloat16(), "nf4").to(np.empty(0))
    assert kernlet.dequantize(q).dtype == np.float32
    pytest.importorskip("ml_dtypes")
    values = kernlet.dequantize(q, "bfloat16")
    same(values, kernlet.dequantize(q.to("cpu")))
    assert kernlet.matmul(values, q).dtype == values.dtype


def test_experts_and_8_bit_input(own):
    w, x = normal(3, 16, 128), normal(7, 128, seed=1)
    q = kernlet.quantize(own(w), "int8")
    wanted = np.einsum("mk,mnk->mn", x, wide(kernlet.dequantize(q))[[0, 0, 2, 2, 2, 2, 2]])
    assert distance(kernlet.matmul(own(x), q, expert_rows=own(np.array([2, 0, 5], "int32"))), wanted) < 1e-5
    with pytest.raises(kernlet.BadDataError):
        kernlet.matmul(own(x), q, expert_rows=own(np.array([2, 0, 4], "int32")))

    q = kernlet.quantize(own(w[0]), "int8")
    x[:, 3] = 500
    wanted = x @ wide(kernlet.dequantize(q)).T
    coarse = distance(kernlet.matmul(kernlet.quantize(own(x), "int8"), q), wanted)
    assert distance(kernlet.matmul(own(x), q, x_format="int8", outlier_threshold=6), wanted) < coarse / 10 < 0.01


def test_faults_in_data_carry_the_cores_message(own):
    w = normal(4, 64)
    q = kernlet.quantize(own(w), "nf4")
    with pytest.raises(kernlet.BadDataError, match="indices is out of range"):
        kernlet.gather(q, own(np.array([4], "int32")))
    w[2, 1] = np.nan
    with pytest.raises(kernlet.BadDataError, match="NaN"):
        kernlet.quantize(own(w), "nf4")


@pytest.mark.parametrize(
    ("format", "choices", "message"),
    [
        ("nf5", {}, "nf5.*expected nf4"),
        ("nf4\0", {}, "NUL"),
        (4, {}, "format is 4"),
        ("q4_k", {}, "multiple of 256"),
        ("mxfp4_gguf", {}, "mxfp4_gguf"),
        ("nf4", {"block_size": 48}, "block_size is 48"),
        ("nf4", {"block_size": 2**32 + 64}, "too large"),
        ("nf4", {"block_size": 64.0}, "expected an integer"),
        ("nf4", {"zero_points": True}, "zero points"),
    ],
)
def test_bad_choices(format, choices, message):
    with pytest.raises((kernlet.KernletError, TypeError), match=message):
        kernlet.quantize(normal(4, 64), format, **choices)


def test_a_tensor_that_does_not_match_its_parts_is_refused():
    q = pickle.loads(pickle.dumps(kernlet.quantize(normal(4, 64), "nf4")))
    assert kernlet.dequantize(q).shape == (4, 64)
    for change, message in [
        ({"shape": (400, 64)}, "has 128 bytes; expected 12800"),
        ({"shape": (-4, 64)}, "-4"),
        ({"shape": (2**64 + 4, 64)}, "too large"),
        ({"shape": (1,) * 9}, "9 axes"),
        ({"parts": {"codes": q.parts["codes"]}}, "expected codes, scales"),
    ]:
        with pytest.raises(ValueError, match=message):
            kernlet.dequantize(dataclasses.replace(q, **change))


def test_plain_weights_are_gathered(own):
    w, rows = normal(9, 40, dtype="float16"), np.array([[8, 0], [3, 3]], "int32")
    same(kernlet.gather(own(w), own(rows)), w[rows])
    with pytest.raises(kernlet.BadDataError, match="element 1 "):
        kernlet.gather(own(w), own(np.array([0, 9], "int32")), "float32")
