"""The usual patterns of sparse attention, as masks."""

from dataclasses import dataclass, fields

import numpy

from kernlet import _c as c
from kernlet._errors import InvalidArgumentError
from kernlet._places import Like
from kernlet._sparse import Sparse
from kernlet._views import Array

VECTOR_LENGTH = 8  # The fused kernel takes this many queries with each key.
_QUERIES_AT_ONCE = 256


@dataclass(frozen=True)
class Pattern:
    """A query sees the keys that any of the parts gives it. A part of 0 is left out."""

    window: int = 0
    block: int = 0
    global_tokens: int = 0

    def __post_init__(self) -> None:
        sizes = {each.name: c.integer(each.name, getattr(self, each.name)) for each in fields(self)}
        for name, size in sizes.items():
            if size < 0:
                raise InvalidArgumentError(f"{name} is {size}; expected a number of tokens")
        if not any(sizes.values()):
            raise InvalidArgumentError("the pattern is empty; give a window, a block or global_tokens")

    def allows(self, query: Array, key: Array) -> Array:
        """Takes positions in any array library, and broadcasts them."""
        seen = (key > query - self.window) & (key < query + self.window)
        if self.block:
            seen |= query // self.block == key // self.block
        if self.global_tokens:
            seen |= (key < self.global_tokens) | ((query < self.global_tokens) & (query >= 0))
        return seen

    def reachable(self, first: int, end: int, keys: int) -> Array:
        """Returns, in order, some keys among which are all that the queries from `first` to `end` see."""
        reach = keys if first < self.global_tokens else max(self.window, self.block)
        near = numpy.arange(max(first - reach, 0), min(end + reach, keys))
        return numpy.union1d(numpy.arange(min(self.global_tokens, keys)), near)


def attention_mask(
    queries: int,
    keys: int | None = None,
    *,
    window: int = 0,
    block: int = 0,
    global_tokens: int = 0,
    causal: bool = False,
    like: Like | None = None,
) -> Sparse:
    """Returns a mask for `sparse_attention`. A query sees every key that `window`, `block` or `global_tokens` gives it.

    Args:
        keys: The number of keys, by default that of the queries. The queries are the last of those tokens.
        window: A query sees the keys that are fewer than this many positions away, on either side.
        block: A query sees its own block of this many tokens.
        global_tokens: So many tokens at the start see all, and are seen by all.
        causal: A query sees no later key. Without any of the three above, it sees all earlier ones.
        like: Where the result goes. The default is NumPy.
    """
    queries = c.integer("queries", queries)
    keys = queries if keys is None else c.integer("keys", keys)
    if not 0 <= queries <= keys:
        raise InvalidArgumentError(f"there are {queries} queries and {keys} keys; expected no more queries than keys")
    causal = c.flag("causal", causal)
    pattern = Pattern(
        max(keys, 1) if causal and not (window or block or global_tokens) else window, block, global_tokens
    )
    counts, indices, values = [numpy.zeros(1, int)], [numpy.zeros(0, "int32")], [numpy.zeros((0, VECTOR_LENGTH), bool)]
    for first in range(keys - queries, keys, _QUERIES_AT_ONCE):
        end = min(first + _QUERIES_AT_ONCE, keys)
        query = numpy.arange(first, end + (first - end) % VECTOR_LENGTH).reshape(-1, 1, VECTOR_LENGTH)
        key = pattern.reachable(first, end, end if causal else keys)[:, None]
        seen = pattern.allows(query, key) & (query < end) & ((key <= query) | (not causal))
        is_entry = seen.any(2)
        counts.append(is_entry.sum(1))
        indices.append(key[is_entry.nonzero()[1], 0].astype("int32"))
        values.append(seen[is_entry])
    offsets = numpy.concatenate(counts).cumsum()
    mask = Sparse((queries, keys), offsets, numpy.concatenate(indices), numpy.concatenate(values), None, VECTOR_LENGTH)
    return mask if like is None else mask.to(like)
