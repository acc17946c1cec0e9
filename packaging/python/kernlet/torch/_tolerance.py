"""What each node of autograd's graph tolerates. A node that is not named here gets its saved tensors back exactly."""

from enum import Enum, auto
from typing import Any

Node = Any  # Of autograd's graph.


class Role(Enum):
    """A product of single values gives a small value a large relative error. That is harmless until a later step, such
    as a root or a logarithm, multiplies the gradient by the inverse of that value. A matrix product's gradient cannot
    single out values so. Hence some saved tensors wait for what becomes of their node's result.
    """

    EXACT = auto()  # Also keeps all that waits before it exact.
    VIEW = auto()  # Saves no values.
    PASSING = auto()  # Keeps its own tensors exact, and scales a gradient by a bounded factor. What waits goes on.
    FACTOR = auto()  # Its gradient is linear in what it saves, value by value. That waits.
    SMOOTH = auto()  # Its slope changes on a scale of 1, whatever the tensor's, so it needs an absolute bound.
    PERIODIC = auto()  # Likewise, but the slope of a cosine is also as small as its input.
    SOFTMAX = auto()  # It needs each probability to a relative bound. They wait.
    LOG_SOFTMAX = auto()  # Its result waits for labels: against soft targets the gradient is a small difference.
    LABELS = auto()  # Picks values by index, and saves its input only for the shape.
    PRODUCT = auto()  # A matrix product. It ends the wait of what comes before.
    ATTENTION = auto()  # Likewise, but it subtracts and exponentiates products of its tensors, so they lose nothing.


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
# Autograd Functions, by their package and name.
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
    """As RMSNorm does. Its saved input then makes up only one direction of each row's gradient."""
    mean = _input_of(rsqrt)
    if mean is not None and mean.name().startswith("AddBackward"):
        mean = _input_of(mean)
    if mean is None or mean.name() != "MeanBackward1":
        return False
    sizes = mean._saved_self_sym_sizes
    return any(sizes[axis_of(axis)] >= _SHORTEST_NORMALIZED_ROW for axis in mean._saved_dim or () if sizes)


def axis_of(saved: int) -> int:
    """A node gives a negative axis as unsigned."""
    return saved - (1 << 64) if saved >= 1 << 63 else saved


def role_of(node: Node) -> Role:
    if (function := getattr(node, "_forward_cls", None)) is not None:
        is_product = (function.__module__.partition(".")[0], function.__name__) in _QUANTIZED_PRODUCTS
        return Role.PRODUCT if is_product else Role.EXACT
    name = node.name()
    if name == "PowBackward0" and node._saved_exponent == 2:
        return Role.FACTOR
    if name == "DivBackward0" and _input_of(node, 1) is None:  # By a constant.
        return Role.PASSING
    if name == "RsqrtBackward0" and _normalizes_long_rows(node):
        return Role.PASSING
    return _ROLES.get(name, Role.EXACT)


def is_activation(node: Node) -> bool:
    """Not a constant, such as a mask or a frozen weight, and not a parameter or a view or a cast of one."""
    while node is not None and _ROLES.get(node.name()) is Role.VIEW:
        node = _input_of(node)
    return node is not None and not node.name().endswith("AccumulateGrad")
