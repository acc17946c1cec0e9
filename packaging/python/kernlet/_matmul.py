"""Products with quantized, sparse or plain weights."""

from typing import NamedTuple

from kernlet import _c as c
from kernlet._calls import Call, moved
from kernlet._contexts import formats
from kernlet._errors import InvalidArgumentError, UnsupportedError
from kernlet._places import place_of
from kernlet._quantized import Quantized, decoded_type, read_quantized
from kernlet._sparse import Sparse
from kernlet._sparse_products import layer_product
from kernlet._views import FLOATS, INDICES, Array, DType, dtype_name, product_shape, shape_of

_X_FORMATS = ("int8", "fp8_e4m3", "fp8_e5m2", "q8_0")


class Choices(NamedTuple):
    """The options of `matmul` that are not arrays."""

    transpose: bool = False
    x_format: str | None = None
    outlier_threshold: float = 0.0
    dtype: DType | None = None


def read_weights(call: Call, name: str, w: Array | Quantized) -> c.Quantized:
    if isinstance(w, Quantized):
        return read_quantized(call, name, w)
    return c.Quantized(view=call.view(name, w, FLOATS).tensor(name))


def x_format_id(x_format: str | None) -> int:
    if x_format is not None and str(x_format) not in _X_FORMATS:
        raise InvalidArgumentError(f"x_format is {x_format!r}; expected {', '.join(_X_FORMATS)}")
    return int(formats()[x_format]["id"]) if x_format else 0


def rounding_flag(round_input: bool) -> int:
    return c.MATMUL_ROUND_INPUT if c.flag("round_input", round_input) else 0


def check_sparse_call(w: Sparse, bias: Array | None, **options: object) -> None:
    """`options` are those of `matmul` that a sparse weight does not take."""
    for name, value in options.items():
        if value is not None and (hasattr(value, "shape") or value):
            raise UnsupportedError(f"w is a Sparse, which takes no {name}")
    if bias is not None and tuple(bias.shape) != (w.shape[0],):
        raise InvalidArgumentError(f"bias has shape {tuple(bias.shape)}; expected {(w.shape[0],)}")


def _with_bias(y: Array, bias: Array) -> Array:
    call = Call(is_differentiable=True)
    call.view("x", y)
    bias = moved("bias", call.view("bias", bias, FLOATS).array, place_of("the result", y))
    total = y + bias
    return total.to(y.dtype) if hasattr(total, "to") else total.astype(y.dtype, copy=False)


def matmul(
    x: Array | Quantized,
    w: Array | Quantized | Sparse,
    bias: Array | None = None,
    *,
    transpose: bool = False,
    expert_rows: Array | None = None,
    x_format: str | None = None,
    outlier_threshold: float = 0.0,
    round_input: bool = False,
    dtype: DType | None = None,
) -> Array:
    """Returns `x[..., K] @ w[N, K].T + bias`, as a linear layer does. Sums are in float32 or in exact integers.

    Args:
        x: The input: float32, float16 or bfloat16, or a `Quantized` in int8 or FP8 if `w` is too.
        w: The weights: a `Quantized` in any format, a plain array, or a `Sparse`. The values of a `Sparse` are integers
            of 4 or 8 bits, or floats of the type of `x` or narrower. It takes only `bias` and `dtype`.
        bias: One value for each output column. With experts, one row of them for each expert.
        transpose: Compute `x[..., N] @ w[N, K]` instead, as a backward pass needs.
        expert_rows: For a mixture of experts `w[E, N, K]`, E counts of int32 or int64. The first expert multiplies that
            many rows of `x`, the second the next rows, and so on. Counts that do not add up raise `BadDataError`.
        x_format: Quantize `x` first: "int8" for int8 weights, or "fp8_e4m3" or "fp8_e5m2" for FP8 weights. Two more
            choices allow rounding only where it is faster: "q8_0" with any weights on the CPU, and "fp8_e4m3" with
            "int4_grouped" or "mxfp4" weights on a GPU.
        outlier_threshold: With `x_format="int8"`, columns of `x` that reach this magnitude are not quantized, as in
            LLM.int8. 0 turns that off.
        round_input: Let a GPU round a float32 `x` to 16 bits, which is much faster for many tokens. The result then
            has bfloat16's error and range.
        dtype: The result's type. The default is the type of `x`.
    """
    if isinstance(w, Sparse):
        check_sparse_call(
            w,
            bias,
            transpose=transpose,
            expert_rows=expert_rows,
            x_format=x_format,
            outlier_threshold=outlier_threshold,
            round_input=round_input,
        )
        product = layer_product(x, w, dtype)
        return product if bias is None else _with_bias(product, bias)
    call = Call(is_differentiable=True)
    inputs: c.Tensor | c.Quantized
    if isinstance(x, Quantized):
        inputs = read_quantized(call, "x", x)
        shape, x_dtype = x.shape, decoded_type(call, x, None)
    else:
        view = call.view("x", x, FLOATS)
        inputs, shape, x_dtype = view.tensor("x"), view.shape, view.dtype
    weights = read_weights(call, "w", w)
    options = c.MatmulOptions(
        flags=(c.MATMUL_TRANSPOSE if c.flag("transpose", transpose) else 0) | rounding_flag(round_input),
        bias=call.optional("bias", bias, FLOATS),
        expert_rows=call.optional("expert_rows", expert_rows, INDICES),
        x_format=x_format_id(x_format),
        outlier_threshold=c.real("outlier_threshold", outlier_threshold),
    )
    dtype = x_dtype if dtype is None else dtype_name("dtype", dtype, FLOATS)
    y = call.result(product_shape(shape, shape_of(weights.view), transpose), dtype)
    function = "kl_matmul_quantized" if isinstance(x, Quantized) else "kl_matmul"
    call.run(function, inputs, weights, y.tensor(), options, can_fault=expert_rows is not None)
    return y.array
