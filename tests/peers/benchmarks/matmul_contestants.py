"""Ours and the peers, behind one interface. Each is made from a matrix of dense weights."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import torch
from binding import WEIGHTS_READY, Stored
from cublas_lt import Int8Product
from timing import copies_of
from weights import encode

import kernlet
from kernlet._c import MATMUL_ROUND_INPUT, MatmulOptions

GROUP = 128
OUTLIER_THRESHOLD = 6.0


@dataclass
class Contestant:
    layers: list
    decoded: torch.Tensor
    # Given x, the values that it really multiplies, and by mode a function from a layer to y.
    prepare: Callable
    capturable: bool = True
    allowed_error: float = 6e-3
    rounds_input: bool = False


def alone(multiply):
    return lambda x: (x, {"alone": lambda layer: multiply(x, layer)})


def ours(library, weights, name, stored_input=False, outliers=False, rounds_input=False, allows_fp8=False, **choices):
    stored = encode(library, weights, name, **choices)
    options = MatmulOptions(flags=MATMUL_ROUND_INPUT if rounds_input else 0)
    if outliers:
        options.x_format, options.outlier_threshold = stored.description.format, OUTLIER_THRESHOLD
    if allows_fp8:
        options.x_format = kernlet.formats()["fp8_e4m3"]["id"]

    def prepare(x):
        y = x.new_full((len(x), len(weights)), torch.nan)
        given = library.quantize(x, name, block_size=choices.get("block_size", 0)) if stored_input else x

        def multiply(flags):
            return lambda layer: library.matmul(given, layer, y, options, flags=flags) or y

        return library.dequantize(given) if stored_input else x, {
            "chained": multiply(WEIGHTS_READY),
            "alone": multiply(0),
        }

    allowed = 4e-2 if allows_fp8 else 2e-2 if outliers else 1e-3 if weights.dtype == torch.float16 else 6e-3
    return Contestant(
        copies_of(stored, stored.nbytes, Stored.clone), library.dequantize(stored), prepare, True, allowed, rounds_input
    )


def cublas(weights):
    return Contestant(copies_of(weights, weights.nbytes, torch.clone), weights, alone(lambda x, layer: x @ layer.T))


def narrowed(values, dtype, largest):
    scale = values.abs().max().float() / largest
    codes = values / scale
    return (codes if dtype.is_floating_point else codes.round()).clamp(-largest, largest).to(dtype), scale


def cublas_lt_fp8(weights):
    codes, scale = narrowed(weights, torch.float8_e4m3fn, 448)

    def prepare(x):
        inputs, input_scale = narrowed(x, torch.float8_e4m3fn, 448)
        multiply = lambda layer: torch._scaled_mm(inputs, layer.T, input_scale, scale, out_dtype=x.dtype)  # noqa: E731
        return inputs.float() * input_scale, {"alone": multiply}

    return Contestant(copies_of(codes, codes.nbytes, torch.clone), codes.float() * scale, prepare)


def cublas_lt_fp8_blocks(weights):
    """Its scales lie along the tokens and the rows, where ours lie along K."""

    def in_blocks(values, rows):
        blocks = values.float().view(-1, rows, values.shape[1] // GROUP, GROUP)
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        codes = (blocks / scales).to(torch.float8_e4m3fn)
        return codes.view(values.shape), scales[:, 0, :, 0], (codes.float() * scales).view(values.shape)

    codes, scales, decoded = in_blocks(weights, GROUP)

    def prepare(x):
        inputs, input_scales, seen = in_blocks(x, 1)
        input_scales = input_scales.T.contiguous().T
        return seen, {
            "alone": lambda layer: torch._scaled_mm(inputs, layer.T, input_scales, scales.T, out_dtype=x.dtype)
        }

    return Contestant(copies_of(codes, codes.nbytes, torch.clone), decoded, prepare)


def cublas_lt_int8(weights):
    """Its output is unscaled int32."""
    codes, _ = narrowed(weights, torch.int8, 127)

    def prepare(x):
        inputs, _ = narrowed(x, torch.int8, 127)
        return inputs, {"alone": Int8Product(inputs, codes)}

    return Contestant(copies_of(codes, codes.nbytes, torch.clone), codes, prepare)


def torch_int4(weights):
    groups = weights.float().view(len(weights), -1, GROUP)
    scales = (groups.abs().amax(2) / 7.5).to(weights.dtype)
    codes = (groups / scales[..., None]).round().clamp(-8, 7)
    nibbles = (codes + 8).to(torch.uint8).view(weights.shape)
    packed = torch._convert_weight_to_int4pack(nibbles[:, ::2] << 4 | nibbles[:, 1::2], 8)
    layer = (packed, torch.stack([scales.T, torch.zeros_like(scales.T)], 2).contiguous())
    layers = copies_of(layer, sum(part.nbytes for part in layer), copy.deepcopy)
    multiply = alone(lambda x, layer: torch._weight_int4pack_mm(x, layer[0], GROUP, layer[1]))
    return Contestant(layers, (codes * scales[..., None]).view(weights.shape), multiply)


def humming_int4(weights):
    from humming.layer import HummingLayer

    scheme = {"dtype": "uint4", "group_size": GROUP}
    first = HummingLayer(*weights.shape, scheme, pad_n_to_multiple=GROUP, torch_dtype=weights.dtype).cuda()
    first.load_from_unquantized(weights)
    first.transform()
    layers = copies_of(first, weights.numel() * 33 // 64, copy.deepcopy)
    # Its own rounding of the weights is not at hand, so the check allows for 4 bits.
    return Contestant(layers, weights, alone(lambda x, layer: layer(x)), allowed_error=0.15)


def bitsandbytes_nf4(weights):
    import bitsandbytes as bnb

    layer = bnb.functional.quantize_4bit(weights, quant_type="nf4")
    layers = copies_of(
        layer,
        layer[0].nbytes + layer[1].absmax.nbytes,
        lambda _: bnb.functional.quantize_4bit(weights, quant_type="nf4"),
    )
    multiply = alone(lambda x, layer: bnb.matmul_4bit(x, layer[0].t(), layer[1]))
    return Contestant(layers, bnb.functional.dequantize_4bit(*layer), multiply)


def bitsandbytes_int8(weights):
    """It waits for the host, so it cannot be captured."""
    import bitsandbytes as bnb

    def make_state(_=None):
        state = bnb.MatmulLtState()
        state.has_fp16_weights = state.is_training = False
        state.threshold = OUTLIER_THRESHOLD
        state.CB, state.SCB, _ = bnb.functional.int8_vectorwise_quant(weights.half())
        return state

    first = make_state()
    multiply = alone(lambda x, state: bnb.matmul(x, state.CB, state=state))
    decoded = first.CB * first.SCB[:, None] / 127
    return Contestant(copies_of(first, first.CB.nbytes, make_state), decoded, multiply, False, 2e-2)
