"""What each node of autograd's graph tolerates. A node that is not named here gets its saved tensors back exactly."""

from enum import Enum, auto
from typing import Any

Node = Any  # A node of autograd's graph.


class Role(Enum):
    """How a node uses the tensors that it saves.

    An elementwise product gives a small value a large relative error. That is harmless until a later step, such as a
    root or a logarithm, multiplies the gradient by the inverse of that value. A matrix product's gradient cannot single
    out values like that. So some saved tensors wait until it is known which node uses their node's result.
    """

    EXACT = auto()  # Its saved tensors stay exact, and so do all that wait on its inputs.
    VIEW = auto()  # It saves no values.
    PASSING = auto()  # Its tensors stay exact. It scales gradients by a bounded factor, so waiting tensors wait on.
    FACTOR = auto()  # Its gradient is elementwise linear in its saved tensors, which wait.
    SMOOTH = auto()  # Its slope changes on a scale of 1, whatever the tensor's, so it needs an absolute bound.
    PERIODIC = auto()  # Likewise, but the slope of a cosine is also as small as its input.
    SOFTMAX = auto()  # It needs a relative bound on each probability. The probabilities wait.
    LOG_SOFTMAX = auto()  # Its result waits for labels: against soft targets the gradient is a small difference.
    LABELS = auto()  # It picks values by index, and saves its input only for the shape.
    PRODUCT = auto()  # A matrix product. The tensors that wait on its inputs are compressed.
    ATTENTION = auto()  # Likewise, but it exponentiates products of its own tensors, so their streams are lossless.


_NAMES = {
    Role.VIEW: "Alias Expand Permute ReshapeAlias Squeeze T ToCopy Transpose UnsafeView Unsqueeze View",
    Role.PASSING: "Add Cat Clone ConstantPadNd Index IndexAdd IndexSelect MaskedFill Mean NativeDropout Neg Relu "
    "Repeat Select Sigmoid Slice Split SplitWithSizes Stack Sum Tanh Unbind Where",
    Role.FACTOR: "Mul",
    Role.SMOOTH: "Gelu Mish Silu",
    Role.PERIODIC: "Cos Sin",
    Role.SOFTMAX: "SafeSoftmax Softmax",
    Role.LOG_SOFTMAX: "LogSoftmax",
    Role.LABELS: "Gather NllLoss NllLoss2D",
    Role.PRODUCT: "Addbmm Addmm Addmv Baddbmm Bmm Convolution GroupedMm Mm Mv",
    Role.ATTENTION: "ScaledDotProductCudnnAttention ScaledDotProductEfficientAttention ScaledDotProductFlashAttention "
    "ScaledDotProductFlashAttentionForCpu",
}
_ROLES = {
    f"{name}Backward{overload}": role
    for role, names in _NAMES.items()
    for name in names.split()
    for overload in range(3)
}
# These autograd Functions, given by package and name, are matrix products.
_QUANTIZED_PRODUCTS = {
    ("kernlet", "Product"),
    ("kernlet", "_AdaptedProduct"),
    ("torch", "GeneratedBackwardFor_kernlet_matmul_default"),
    ("bitsandbytes", "MatMul4Bit"),
    ("bitsandbytes", "MatMul8bitLt"),
}
_SHORTEST_NORMALIZED_ROW = 32


def _input_of(node: Node, index: int = 0) -> Node:
    return node.next_functions[index][0]


def _normalizes_long_rows(rsqrt: Node) -> bool:
    """Returns whether an rsqrt is RMSNorm's, whose saved input affects only one direction of each row's gradient."""
    mean = _input_of(rsqrt)
    if mean is not None and mean.name().startswith("AddBackward"):
        mean = _input_of(mean)
    if mean is None or mean.name() != "MeanBackward1":
        return False
    sizes = mean._saved_self_sym_sizes
    return any(sizes[axis_of(axis)] >= _SHORTEST_NORMALIZED_ROW for axis in mean._saved_dim or () if sizes)


def axis_of(saved: int) -> int:
    """Returns a saved axis with its sign. A node reports a negative axis as an unsigned number."""
    return saved - (1 << 64) if saved >= 1 << 63 else saved


def role_of(node: Node) -> Role:
    if (function := getattr(node, "_forward_cls", None)) is not None:
        is_product = (function.__module__.partition(".")[0], function.__name__) in _QUANTIZED_PRODUCTS
        return Role.PRODUCT if is_product else Role.EXACT
    name = node.name()
    if name == "PowBackward0" and node._saved_exponent == 2:
        return Role.FACTOR
    if name == "DivBackward0" and _input_of(node, 1) is None:  # The divisor is a constant.
        return Role.PASSING
    if name == "RsqrtBackward0" and _normalizes_long_rows(node):
        return Role.PASSING
    return _ROLES.get(name, Role.EXACT)


def is_activation(node: Node) -> bool:
    """Returns False for a constant, such as a mask or a frozen weight, and for a parameter or its view or cast."""
    while node is not None and _ROLES.get(node.name()) is Role.VIEW:
        node = _input_of(node)
    return node is not None and not node.name().endswith("AccumulateGrad")
