"""Quantizes a weight from the statistics of its input: a search for scales, GPTQ, and a sweep of coordinate descent."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from kernlet._contexts import formats
from kernlet._encodings import Encoding
from kernlet._quantized import Quantized, encode, round_columns
from kernlet.torch._operators import name_of
from kernlet.torch.distributed._shards import ROWS, shard

_PANEL = 128  # The columns that are rounded in one call.
_STRIP = 1024  # The Hessian is symmetric, so it is summed in strips that start at the diagonal.
_OCTET = 8
_IN_OCTETS = ("iq3_xxs", "iq3_s")
_COARSE = ("q2_k", "q3_k")  # Feedback moves their values so far that a second search for the scales pays.
# Each of these is a + b * columns / tokens, since a fit to few tokens does harm on other text. A column's own share of
# the damping is of its importance. The common share is of the median, and keeps a column that the text hardly excites
# from being thrown away. The correction of the drift is divided by the third.
_OWN_DAMPING = (0.1, 1.0)
_COMMON_DAMPING = (0.2, 1.5)
_DRIFT_DIVISOR = (1.0, 2.5)
# Times the median. A column with massive activations counts as if it were only this large, or else the other columns
# would be ruined to make up for its error.
_MOST_IMPORTANCE = 1e4


@contextmanager
def _on_tensor_cores() -> Iterator[None]:
    """The products of 16-bit inputs stay exact, and the sums f32."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


class Factor(NamedTuple):
    """With its columns in this order, the damped Hessian is U D U^T. `upper` is U, with D on its diagonal.

    `coupling` is that Hessian in bfloat16, with each column divided by its diagonal entry.
    """

    order: Tensor
    upper: Tensor
    coupling: Tensor


class Statistics:
    """Sums over an input's tokens: the Hessian x^T x, and the drift (x0 - x)^T x from the original model's x0."""

    def __init__(self, x: Tensor) -> None:
        self.tokens = 0
        self._hessian = x.new_zeros((x.shape[1],) * 2, dtype=torch.float32)
        self._drift: Tensor | None = None
        self._factors: dict[int, Factor] = {}

    def add(self, x: Tensor, original: Tensor | None = None) -> None:
        self.tokens += len(x)
        wide = x.float()
        with _on_tensor_cores():
            for at in range(0, x.shape[1], _STRIP):
                self._hessian[at : at + _STRIP, at:].addmm_(wide[:, at : at + _STRIP].T, wide[:, at:])
        if original is not None:
            narrow = x.bfloat16() if x.dtype == torch.float16 else x
            drift = (original - x).to(narrow.dtype).T @ narrow
            self._drift = drift.float() if self._drift is None else self._drift.add_(drift)

    def is_finite(self) -> bool:
        return bool(self._hessian.diagonal().isfinite().all() and (self._drift is None or self._drift.isfinite().all()))

    def is_excited(self) -> bool:
        return bool(self._hessian.diagonal().mean() > 1e-30)

    def _for_tokens(self, line: tuple[float, float]) -> float:
        return line[0] + line[1] * len(self._hessian) / self.tokens

    @cached_property
    def _squares(self) -> Tensor:
        squares = self._hessian.diagonal()
        common = min(self._for_tokens(_COMMON_DAMPING), 1.0) * squares.sort().values[len(squares) // 2]
        return squares + common + 1e-6 * squares.mean()

    @cached_property
    def importance(self) -> Tensor:
        return self._squares.clamp(max=_MOST_IMPORTANCE * self._squares.sort().values[len(self._squares) // 2])

    def factor(self, together: int) -> Factor:
        """Orders the columns, in groups of `together`, from the most important."""
        if together not in self._factors:
            groups = self.importance.view(-1, together).sum(1).argsort(descending=True, stable=True)
            order = (groups[:, None] * together + torch.arange(together, device=groups.device)).flatten()
            # Cholesky's lower triangle of the reversed matrix is the upper one that is wanted.
            back = order.flip(0)
            lengths = self._squares[back].sqrt()
            above = self._hessian.triu(1)
            matrix = above[back[:, None], back]
            del above
            matrix = (matrix + matrix.T).div_(lengths).div_(lengths[:, None])
            damped = 1 + self._for_tokens(_OWN_DAMPING)
            matrix.diagonal().fill_(damped)
            sizes = self.importance[back, None].sqrt()
            coupling = (matrix * sizes).div_(sizes.T * damped).bfloat16().flip(0, 1)
            matrix = torch.linalg.cholesky(matrix).mul_(sizes)
            roots = matrix.diagonal().clone()
            matrix.div_(roots).diagonal().copy_(roots.square())
            self._factors[together] = Factor(order, matrix.flip(0, 1), coupling)
        return self._factors[together]

    def forget_factors(self) -> None:
        self._factors.clear()

    def target(self, matrix: Tensor, factor: Factor) -> Tensor:
        """Returns the weights that best give the original model's outputs from these inputs."""
        if self._drift is None:
            return matrix.float()
        order, upper, _ = factor
        shrunk = (self.importance / self._squares).sqrt()
        with _on_tensor_cores():
            change: Tensor = ((matrix * shrunk) @ self._drift).mul_(shrunk)[:, order]
        change = torch.linalg.solve_triangular(upper.T, change, upper=False, left=False, unitriangular=True)
        change = change.div_(upper.diagonal() * self._for_tokens(_DRIFT_DIVISOR))
        change = torch.linalg.solve_triangular(upper, change, upper=True, left=False, unitriangular=True)
        return change[:, order.argsort()].add_(matrix)


def _round_panel(q: Quantized, values: Tensor, fed: Tensor, columns: Tensor, inner: Tensor) -> Tensor:
    """Rounds each column after adding `fed`, and `inner` times the errors before it. Returns the errors."""
    fed = torch.linalg.solve_triangular(inner, fed, upper=True, left=False, unitriangular=True)
    errors: Tensor = values - round_columns(q, values + fed, columns.int(), inner)
    return errors


def _feed_back(q: Quantized, matrix: Tensor, factor: Factor) -> Tensor:
    """Returns the errors, in the factor's order."""
    order, upper, _ = factor
    errors = matrix[:, order].float()  # A column holds its values until it is rounded.
    for at in range(0, len(order), _PANEL):
        panel = slice(at, at + _PANEL)
        with _on_tensor_cores():
            fed = errors[:, :at] @ upper[:at, panel]
        errors[:, panel] = _round_panel(q, errors[:, panel], fed, order[panel], upper[panel, panel].contiguous())
    return errors


def _descend(q: Quantized, matrix: Tensor, errors: Tensor, factor: Factor) -> None:
    """Rounds each column again, now that the errors of the later ones are known too."""
    order, _, coupling = factor
    for at in range(0, len(order), _PANEL):
        panel = slice(at, at + _PANEL)
        others = coupling[:, panel].float()
        inner = others[panel].triu()
        others[panel] -= inner
        with _on_tensor_cores():
            fed = errors @ others
        errors[:, panel] = _round_panel(q, matrix[:, order[panel]].float(), fed, order[panel], inner)


def _with_scales_for_feedback(q: Quantized, matrix: Tensor, factor: Factor) -> Quantized:
    """Searches again, on the values that were really rounded."""
    order, upper, _ = factor
    errors = _feed_back(q, matrix, factor)
    with _on_tensor_cores():
        fed = errors @ upper.triu(1)
    back = order.argsort()
    return encode(fed[:, back].add_(matrix), q.encoding, importance=upper.diagonal()[back])


def quantize_with(values: Tensor, encoding: Encoding, inputs: Sequence[Statistics | None]) -> Quantized:
    """`inputs` has an entry for each matrix of `values`. One that is None is only searched."""
    inputs = [each if each is not None and each.is_excited() else None for each in inputs]
    if not any(inputs) or not formats()[encoding.format]["has_search"]:
        return encode(values, encoding, search=True)
    rows, columns = values.shape[-2:]
    together = _OCTET if encoding.format in _IN_OCTETS else 1
    importance = torch.stack([values.new_ones(columns).float() if each is None else each.importance for each in inputs])
    dtype = name_of(values.dtype)
    if values.dim() == 2 and inputs[0] is not None:
        values = inputs[0].target(values, inputs[0].factor(together))
    q = encode(values, encoding, importance=importance.view(*values.shape[:-2], columns))
    if values.dim() == 2 and inputs[0] is not None and encoding.format in _COARSE:
        q = _with_scales_for_feedback(q, values, inputs[0].factor(together))

    block = q.encoding.block_size if formats()[encoding.format]["blocks_cross_rows"] else 1
    if block > 1 and (columns % 2 or (len(inputs) > 1 and rows * columns % block)):
        return replace(q, dtype=dtype)  # Its rows share bytes, or its matrices share blocks.
    flat = replace(q, shape=(len(inputs) * rows, columns))
    for index, (matrix, statistics) in enumerate(zip(values.view(-1, rows, columns), inputs, strict=True)):
        if statistics is not None:
            own = flat if len(inputs) == 1 else shard(flat, ROWS, index * rows, (index + 1) * rows)
            errors = _feed_back(own, matrix, statistics.factor(together))
            if together == 1:
                _descend(own, matrix, errors, statistics.factor(together))
            q.parts["codes"].view(len(inputs), -1)[index] = own.parts["codes"]
            if len(inputs) > 1:
                statistics.forget_factors()
    return replace(q, dtype=dtype)
