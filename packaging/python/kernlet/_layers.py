"""A transformer's products as its layers make them: several of one input, with a gate, and by expert."""

from collections.abc import Sequence
from ctypes import c_int64

from kernlet import _c as c
from kernlet._calls import Call
from kernlet._errors import InvalidArgumentError
from kernlet._matmul import read_weights, rounding_flag, x_format_id
from kernlet._quantized import Quantized
from kernlet._views import FLOATS, INDICES, Array, DType, Shape, View, dtype_name, product_shape, shape_of

_ACTIVATIONS = {
    "silu": c.ACTIVATION_SILU,
    "gelu": c.ACTIVATION_GELU,
    "gelu_tanh": c.ACTIVATION_GELU_TANH,
    "gpt_oss": c.ACTIVATION_GPT_OSS,
}


def _outputs_of(name: str, w: c.Quantized) -> int:
    if len(shape := shape_of(w.view)) < 2:
        raise InvalidArgumentError(f"{name} has shape {shape}; expected a matrix, or one for each expert")
    return shape[-2]


def _result(call: Call, x: View, shape: Shape, dtype: DType | None) -> View:
    return call.result(shape, x.dtype if dtype is None else dtype_name("dtype", dtype, FLOATS))


def _gate_options(
    activation: str,
    alpha: float,
    limit: float,
    interleaved: bool,
    x_format: str | None,
    round_input: bool,
    **biases: c.Tensor,
) -> c.GatedOptions:
    if str(activation) not in _ACTIVATIONS:
        raise InvalidArgumentError(f"activation is {activation!r}; expected {', '.join(_ACTIVATIONS)}")
    return c.GatedOptions(
        flags=(c.GATED_INTERLEAVED if c.flag("interleaved", interleaved) else 0) | rounding_flag(round_input),
        activation=_ACTIVATIONS[str(activation)],
        alpha=c.real("alpha", alpha),
        limit=c.real("limit", limit),
        x_format=x_format_id(x_format),
        **biases,
    )


def matmul_many(
    x: Array,
    weights: Sequence[Array | Quantized],
    biases: Sequence[Array | None] | None = None,
    *,
    x_format: str | None = None,
    round_input: bool = False,
    dtype: DType | None = None,
) -> list[Array]:
    """Returns `matmul(x, w, bias)` for each of the weights, as for Q, K and V. For a few tokens it is one launch.

    Args:
        weights: A list of matrices, which may differ in format.
        biases: A list with a bias or None for each.
        x_format, round_input, dtype: As in `matmul`. The only `x_format` here is FP8 for 4-bit weights.
    """
    for name, given in (("weights", weights), ("biases", () if biases is None else biases)):
        if not isinstance(given, list | tuple):
            raise TypeError(f"{name} is {type(given).__name__}; expected a list")
    count = len(weights)
    if count == 0 or (biases is not None and len(biases) != count):
        raise InvalidArgumentError(f"there are {count} weights; expected at least one, and as many biases if any")
    call = Call(is_differentiable=True)
    inputs = call.view("x", x, FLOATS)
    matrices = [read_weights(call, f"weights[{i}]", w) for i, w in enumerate(weights)]
    added = [call.optional(f"biases[{i}]", bias, FLOATS) for i, bias in enumerate(biases or [None] * count)]
    results = [_result(call, inputs, product_shape(inputs.shape, shape_of(w.view), False), dtype) for w in matrices]
    arrays = (
        (c.Quantized * count)(*matrices),
        (c.Tensor * count)(*added),
        (c.Tensor * count)(*[y.tensor() for y in results]),
    )
    options = c.MatmulOptions(flags=rounding_flag(round_input), x_format=x_format_id(x_format))
    call.run("kl_matmul_many", inputs.tensor("x"), *arrays, c_int64(count), options, can_fault=False)
    return [y.array for y in results]


def matmul_gated(
    x: Array,
    gate: Array | Quantized,
    up: Array | Quantized | None = None,
    *,
    activation: str = "silu",
    gate_bias: Array | None = None,
    up_bias: Array | None = None,
    interleaved: bool = False,
    alpha: float = 0.0,
    limit: float = 0.0,
    x_format: str | None = None,
    round_input: bool = False,
    dtype: DType | None = None,
) -> Array:
    """Returns `activation(x @ gate.T + gate_bias) * (x @ up.T + up_bias)`. For a few tokens it is one launch.

    Args:
        gate, up: Matrices `[N, K]`. Without `up`, `gate` is `[2 * N, K]` and holds both, as `gate_bias` then does.
        activation: "silu", "gelu", "gelu_tanh", or "gpt_oss" for `g * sigmoid(alpha * g) * (u + 1)`.
        interleaved: The joint matrix has gate and up rows in turns, as in gpt-oss. Otherwise the gate's come first.
        alpha: For "gpt_oss". 0 means 1.702.
        limit: The gate is clamped to this from above, and the up values from both sides. 0 means 7 for "gpt_oss", and
            otherwise no limit.
        x_format, round_input, dtype: As in `matmul`. The only `x_format` here is FP8 for 4-bit weights.
    """
    call = Call(is_differentiable=True)
    inputs = call.view("x", x, FLOATS)
    first, second = read_weights(call, "gate", gate), None if up is None else read_weights(call, "up", up)
    biases = {
        "gate_bias": call.optional("gate_bias", gate_bias, FLOATS),
        "up_bias": call.optional("up_bias", up_bias, FLOATS),
    }
    options = _gate_options(activation, alpha, limit, interleaved, x_format, round_input, **biases)
    y = _result(call, inputs, (*inputs.shape[:-1], _outputs_of("gate", first) // (2 if up is None else 1)), dtype)
    call.run("kl_matmul_gated", inputs.tensor("x"), first, second, y.tensor(), options, can_fault=False)
    return y.array


def matmul_indexed(
    x: Array,
    indices: Array,
    w: Array | Quantized,
    bias: Array | None = None,
    *,
    x_format: str | None = None,
    round_input: bool = False,
    dtype: DType | None = None,
) -> Array:
    """Returns `y[..., S, N]`, where each of a token's S choices multiplies it by that expert of `w[E, N, K]`.

    Args:
        x: `[..., K]`, or `[..., S, K]` with a row for each choice.
        indices: `[..., S]` of int32 or int64. -1 is no expert, and gives zeros. Any other index out of range raises
            `BadDataError`.
        bias: `[E, N]`.
        x_format, round_input, dtype: As in `matmul`. The only `x_format` here is FP8 for 4-bit weights.
    """
    call = Call(is_differentiable=True)
    inputs, choices = call.view("x", x, FLOATS), call.view("indices", indices, INDICES)
    weights = read_weights(call, "w", w)
    options = c.MatmulOptions(
        flags=rounding_flag(round_input), x_format=x_format_id(x_format), bias=call.optional("bias", bias, FLOATS)
    )
    y = _result(call, inputs, (*choices.shape, _outputs_of("w", weights)), dtype)
    call.run("kl_matmul_indexed", inputs.tensor("x"), choices.tensor("indices"), weights, y.tensor(), options)
    return y.array


def experts(
    x: Array,
    indices: Array,
    routing: Array,
    gate: Array | Quantized,
    up: Array | Quantized | None,
    down: Array | Quantized,
    *,
    activation: str = "silu",
    gate_bias: Array | None = None,
    up_bias: Array | None = None,
    down_bias: Array | None = None,
    interleaved: bool = False,
    alpha: float = 0.0,
    limit: float = 0.0,
    x_format: str | None = None,
    round_input: bool = False,
    dtype: DType | None = None,
) -> Array:
    """Returns a whole layer of experts: for each token, the sum of its chosen experts' outputs times their weights.

    An expert is `matmul_gated`, whose options these are, and then a product with `down`. Each bias has a row for each
    expert.

    Args:
        x: `[..., H]`.
        indices: `[..., S]`, as in `matmul_indexed`.
        routing: The router's weight for each of those choices.
        gate, up: `[E, I, H]`, or `gate[E, 2 * I, H]` with both and None.
        down: `[E, N, I]`.
    """
    call = Call(is_differentiable=True)
    inputs = call.view("x", x, FLOATS)
    choices = (
        call.view("indices", indices, INDICES).tensor("indices"),
        call.view("routing", routing, FLOATS).tensor("routing"),
    )
    first, second = read_weights(call, "gate", gate), None if up is None else read_weights(call, "up", up)
    last = read_weights(call, "down", down)
    given = {"gate_bias": gate_bias, "up_bias": up_bias, "down_bias": down_bias}
    biases = {name: call.optional(name, bias, FLOATS) for name, bias in given.items()}
    options = _gate_options(activation, alpha, limit, interleaved, x_format, round_input, **biases)
    y = _result(call, inputs, (*inputs.shape[:-1], _outputs_of("down", last)), dtype)
    call.run("kl_experts", inputs.tensor("x"), *choices, first, second, last, y.tensor(), options)
    return y.array
