"""The method that every contestant is timed by. docs/reference/benchmarks.md gives it in words."""

import itertools
import statistics
import time

import torch

ROTATED_BYTES = 400_000_000
CHECKED_TOKENS = 64


def copies_of(weights, nbytes, clone):
    """Enough that no cache serves them."""
    return [weights, *(clone(weights) for _ in range(min(ROTATED_BYTES // nbytes, 511)))]


def microseconds(multiply, layers, count, samples=11, rest=0.0, graph=True):
    """The median time of multiply(layer), in runs of `count` calls. The current stream must not be the default one."""
    calls = [layers[index % len(layers)] for index in range(count)]

    def queue():
        for layer in calls:
            multiply(layer)

    multiply(layers[0])
    if graph:
        captured = torch.cuda.CUDAGraph()
        captured.capture_begin()
        try:
            queue()
        finally:
            captured.capture_end()
        queue = captured.replay
    events = [torch.cuda.Event(enable_timing=True) for _ in range(samples + 1)]
    torch.cuda.synchronize()
    time.sleep(rest)
    queue()
    for event in events[:-1]:
        event.record()
        queue()
    events[-1].record()
    events[-1].synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(events)) * 1e3 / len(calls)


def checked_rows(matrix):
    """An even sample of the tokens, with the first and the last."""
    places = torch.linspace(0, len(matrix) - 1, min(len(matrix), CHECKED_TOKENS), dtype=torch.float64)
    return matrix[places.round().long()]


def exact_product(x, weights):
    return checked_rows(x).double() @ weights.double().T


def relative_error(y, exact):
    return float((checked_rows(y).double() - exact).norm() / exact.norm())
