"""Follows autograd's graph as the forward pass builds it, and settles each saved activation by its node's role.

A hook for saved tensors is not told who saves. But that is the newest node, whose sequence number it can read. After
each call of PyTorch the new nodes are reached from the results, and claim what was saved under their numbers.
"""

from collections.abc import Callable
from typing import Any
from weakref import ref

import torch
from torch import Tensor
from torch._C._autograd import _get_sequence_nr
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from kernlet.torch._saved import Saved, Store, alive
from kernlet.torch._tolerance import Node, Role, axis_of, role_of

_Waiting = frozenset["ref[Saved]"]  # The graph outlives what it has saved, so it must not hold that.
_NONE: _Waiting = frozenset()
_SEQUENCES = (tuple, list)
_SOFTMAXES = (Role.SOFTMAX, Role.LOG_SOFTMAX)


class Watcher(TorchFunctionMode):
    """Stores in the metadata of each new node the saved tensors that wait on that node's result."""

    def __init__(self, store: Store) -> None:
        super().__init__()
        self._store = store
        self._key = object()
        self._first = _get_sequence_nr()
        self._unfinished = self._first  # The nodes with lower numbers have saved all that they will.
        self._unclaimed: dict[int, list[ref[Saved]]] = {}

    def note(self, saved: Saved) -> None:
        """Files a saved tensor under the newest node. A checkpoint's inputs have no node, and none may claim them."""
        if (newest := _get_sequence_nr() - 1) >= self._unfinished:
            self._unclaimed.setdefault(newest, []).append(ref(saved))

    def forget_unclaimed(self) -> None:
        """Drops the unclaimed tensors when a backward pass runs, because its threads number their nodes separately."""
        self._unclaimed.clear()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # The forward pass of a Function runs without gradients, before its node saves anything.
        if is_compiling() or not torch.is_grad_enabled():
            return func(*args, **(kwargs or {}))
        self._unfinished = _get_sequence_nr()
        result = func(*args, **(kwargs or {}))
        for each in result if isinstance(result, _SEQUENCES) else (result,):
            if type(each) is Tensor and (node := each.grad_fn) is not None and self._is_of_this_block(node):
                self._follow(node)
        return result

    def _is_of_this_block(self, node: Node) -> bool:
        """A parameter's node has the highest number."""
        return bool(self._first <= node._sequence_nr() < 1 << 63)

    def _follow(self, last: Node) -> None:
        """Visits the unseen nodes behind `last`, each after its inputs. It runs for every call, so it is kept lean."""
        key, stack = self._key, [last]
        tolerated: list[Saved] = []
        while stack:
            node = stack[-1]
            if key in (metadata := node.metadata):
                stack.pop()
                continue
            waiting = _NONE
            for each, _ in node.next_functions:
                if each is None:
                    continue
                if theirs := each.metadata.get(key):
                    waiting = waiting | theirs if waiting else theirs
                elif theirs is None and self._is_of_this_block(each):
                    stack.append(each)
            if stack[-1] is not node:
                continue
            own = self._unclaimed.pop(node._sequence_nr(), ())
            if own or (waiting and role_of(node) is not Role.VIEW):
                waiting = self._settle(node, alive(own), alive(waiting), tolerated)
            metadata[key] = waiting
            stack.pop()
        # Compression comes last, since a later node of this call may need the same tensor exactly. A softmax goes
        # first, because the other roles can reuse its stream.
        if tolerated:
            self._store.compress(sorted(tolerated, key=lambda saved: saved.role not in _SOFTMAXES))

    @staticmethod
    def _settle(node: Node, own: list[Saved], waiting: list[Saved], tolerated: list[Saved]) -> _Waiting:
        """Keeps some tensors exact, adds some to `tolerated`, and returns those that still wait."""
        role = role_of(node)
        for saved in own:
            saved.role = role
            if role in _SOFTMAXES:
                saved.axis = axis_of(node._saved_dim)

        exact: list[Saved] = []
        if role is not Role.VIEW:
            logarithms = [each for each in waiting if each.role is Role.LOG_SOFTMAX]
            waiting = [each for each in waiting if each.role is not Role.LOG_SOFTMAX]
            (tolerated if role is Role.LABELS else exact).extend(logarithms)
        if role in (Role.PRODUCT, Role.ATTENTION):
            tolerated += waiting
            waiting = []
        elif role in (Role.EXACT, Role.LOG_SOFTMAX):
            exact += waiting
            waiting = []

        # A product of two activations may be a Gram matrix, whose inverse or whose distances magnify any error.
        has_two_factors = role is Role.PRODUCT and len(own) == 2 and not hasattr(node, "_forward_cls")
        if has_two_factors or role in (Role.FACTOR, Role.SOFTMAX, Role.LOG_SOFTMAX):
            waiting += own
        elif role in (Role.PRODUCT, Role.SMOOTH, Role.PERIODIC, Role.LABELS, Role.ATTENTION):
            tolerated += own
        else:
            exact += own
        for saved in exact:
            saved.keep()
        return frozenset(ref(each) for each in waiting if not each.memory.is_kept and each.exact_values() is not None)
