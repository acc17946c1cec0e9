"""A pass of Inductor that joins the products of one input, and lets products overlap the kernel before them."""

import operator as operators
import sys
from collections import deque
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from kernlet import _c as c
from kernlet import _layers
from kernlet.torch._launches import weight_from
from kernlet.torch._operators import operator
from kernlet.torch._plans import planned

_MOST_JOINED = 3  # One launch takes no more, and joining keeps results alive for longer.
_SEPARATOR = ";"


def _multiply(inputs: Any, _: Any, counts: Any, encodings: str, sizes: Any, dtype: torch.dtype) -> list[Tensor]:
    x, *rest = inputs
    weights = []
    for count, encoding, rows in zip(counts, encodings.split(_SEPARATOR), sizes, strict=True):
        weights.append(weight_from(rest[:count], encoding, (rows, x.shape[-1])))
        rest = rest[count:]
    return _layers.matmul_many(x, weights, rest, dtype=dtype)


@operator(
    "matmul_many",
    "(Tensor x, Tensor[] parts, int[] counts, str encodings, SymInt[] rows, Tensor?[] biases, ScalarType dtype, "
    "bool weights_ready) -> Tensor[]",
)
def matmul_many_op(
    x: Tensor,
    parts: list[Tensor],
    counts: Sequence[int],
    encodings: str,
    rows: Sequence[int],
    biases: list[Tensor | None],
    dtype: torch.dtype,
    weights_ready: bool,
) -> list[Tensor]:
    """`counts` gives each weight's number of parts. It has no gradient, since the pass runs after autograd."""
    settings = (tuple(counts), encodings, tuple(rows), dtype)
    flags = c.CALL_WEIGHTS_READY if weights_ready else 0
    return planned(_multiply, (x.contiguous(), *parts, *biases), (), *settings, flags=flags)


@matmul_many_op.register_fake
def _(x: Tensor, *arguments: Any) -> list[Tensor]:
    rows, _, dtype, _ = arguments[3:]
    return [x.new_empty((*x.shape[:-1], each), dtype=dtype) for each in rows]


def _is_plain_product(node: Node) -> bool:
    if node.target is not torch.ops.kernlet.matmul.default or node.kwargs:
        return False
    shape: Any = node.args[3]
    return len(shape) == 2 and node.args[5:8] == (None, False, None)  # No experts, transpose or x_format.


def _reads_stored_weights(node: Node) -> bool:
    """The graph is functional, so a weight that it has computed or written to is no longer one of its inputs."""
    _, parts, _, shape, bias, *_ = arguments = list[Any](node.args)
    operands = [*parts, *shape, bias]
    is_stored = all(each.op == "placeholder" for each in operands if isinstance(each, Node))
    return is_stored and not any(isinstance(each, Node) for each in arguments[5:])


def _follows_product(x: Node) -> bool:
    """The graph's first product starts only when all earlier work has ended, writes to the weights included."""
    waiting, seen = deque([x]), {x}
    while waiting:
        node = waiting.popleft()
        if node.target is torch.ops.kernlet.matmul_many.default or _is_plain_product(node):
            return True
        waiting += [each for each in node.all_input_nodes if each not in seen]
        seen.update(node.all_input_nodes)
    return False


def _join(products: list[Node], weights_ready: bool) -> None:
    graph = products[0].graph
    x, parts, encodings, shapes, biases, *_, dtypes = zip(*(list[Any](each.args) for each in products), strict=True)
    weights = ([each for own in parts for each in own], [len(own) for own in parts], _SEPARATOR.join(encodings))
    arguments = (x[0], *weights, [shape[0] for shape in shapes], list(biases), dtypes[0], weights_ready)
    with graph.inserting_before(products[0]):
        joint = graph.call_function(torch.ops.kernlet.matmul_many.default, arguments)
        results = [graph.call_function(operators.getitem, (joint, i)) for i in range(len(products))]
    joint.meta["val"] = [each.meta["val"] for each in products]
    for product, result in zip(products, results, strict=True):
        result.meta["val"] = product.meta["val"]
        product.replace_all_uses_with(result)
        graph.erase_node(product)


def _rewrite(match: Any, x: Node, *arguments: Any, **_: Any) -> None:
    def is_sibling(node: Node) -> bool:
        is_alike = _is_plain_product(node) and node.args[0] is x and node.args[-1] == arguments[-1]
        return is_alike and _reads_stored_weights(node)

    if not is_sibling(match.output_node()):
        return
    siblings, weights_ready = sorted(filter(is_sibling, x.users)), _follows_product(x)
    if len(siblings) > 1 or weights_ready:
        for first in range(0, len(siblings), _MOST_JOINED):
            _join(siblings[first : first + _MOST_JOINED], weights_ready)


@cache
def _register(passes: Any) -> None:
    from torch._inductor.pattern_matcher import CallFunctionVarArgs, register_graph_pattern

    pattern = CallFunctionVarArgs(torch.ops.kernlet.matmul.default)
    register_graph_pattern(pattern, pass_dict=passes.pass_patterns[1])(_rewrite)


def register_with_inductor() -> None:
    """Inductor takes seconds to import, so this waits until a product is traced after torch.compile has done that."""
    if passes := sys.modules.get("torch._inductor.fx_passes.post_grad"):
        _register(passes)
