"""Brings the faults that a GPU finds in queued work back to the thread that queued it.

Each thread has a report in pinned memory, which a kernel writes only if it finds a fault. So every call can look at it
without waiting.
"""

import os
import sys
import threading
import warnings
import weakref
from ctypes import addressof, byref, c_uint64, c_void_p, sizeof
from itertools import count

import numpy

from kernlet import _c as c
from kernlet._contexts import context_for
from kernlet._errors import BadDataError
from kernlet._places import Like, Place, place_like

# A GPU's reports are handed out round-robin. Queued work and captured graphs may still write to the report of a thread
# that has ended, so that report is reused as late as possible.
_REPORTS = 4096


class Claim:
    """A thread's hold on one report, with a kl_call that names the report and that the thread's launches reuse."""

    def __init__(self, report: c.Report, place: Place) -> None:
        self.report = report
        self.call = c.Call(report=addressof(report))
        self.call_reference = byref(self.call)
        self.place = place  # The latest call's place, which knows the stream to clear the report on.
        # PyTorch runs the backward passes of a GPU on a thread of its own.
        torch = sys.modules.get("torch")
        self.is_of_backward = torch is not None and torch._C._current_graph_task_id() != -1

    def raise_fault(self, which_call: str) -> None:
        if cause := _take(self.report, self.place):
            raise BadDataError(f"{which_call} on {self.place} found a fault: {cause}")


def _take(report: c.Report, place: Place) -> str | None:
    try:
        c.check(c.core().kl_report_take(context_for(place.gpu), byref(report), c_void_p(place.stream())))
    except BadDataError as error:
        return str(error).removeprefix("kl_report_take: ")
    return None


class _Reports:
    """The reports of one GPU."""

    def __init__(self, gpu: int) -> None:
        kind, data = c.Report * _REPORTS, c_void_p()
        c.check(c.core().kl_allocate(context_for(gpu), c.CPU, c_uint64(sizeof(kind)), byref(data)))
        self._reports = kind.from_address(data.value or 0)
        words = numpy.frombuffer(memoryview(self._reports), "int32").reshape(_REPORTS, -1)
        words[:] = 0
        self._statuses = words[:, 0]
        self._claims: weakref.WeakValueDictionary[int, Claim] = weakref.WeakValueDictionary()
        self._turns = count()

    def claim(self, place: Place) -> Claim:
        """Gives the calling thread a report. Threads share one only if there are more live threads than reports."""
        for _ in range(_REPORTS):
            index = next(self._turns) % _REPORTS
            if index not in self._claims:
                self._warn_if_left(index, place)
                break
        claim = Claim(self._reports[index], place)
        self._claims.setdefault(index, claim)
        return claim

    def raise_unowned(self, place: Place) -> None:
        """Raises the faults of backward passes, and warns of those of threads that have ended."""
        for index in numpy.flatnonzero(self._statuses > 0).tolist():
            if (claim := self._claims.get(index)) is None:
                self._warn_if_left(index, place)
            elif claim.is_of_backward:
                claim.raise_fault("a backward pass")

    def _warn_if_left(self, index: int, place: Place) -> None:
        if self._statuses[index] > 0 and (cause := _take(self._reports[index], place)):
            warnings.warn(f"a thread that has ended left a fault on {place}: {cause}", RuntimeWarning, stacklevel=4)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.claims: dict[int, Claim] = {}  # The key is the GPU.


_reports: dict[int, _Reports] = {}
_thread = _Thread()


def _forget() -> None:
    """Drops the reports in a forked child, which cannot read pinned memory."""
    _reports.clear()
    _thread.claims.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)


def begin_call(place: Place) -> Claim | None:
    """Raises any fault of this thread's earlier calls. Returns the thread's claim on that GPU, or None on the CPU."""
    claims, gpu = _thread.claims, place.gpu
    for claim in claims.values():
        if claim.report.status > 0:
            claim.raise_fault("an earlier call")
    if gpu is None:
        return None
    if gpu not in claims:
        claims[gpu] = (_reports.get(gpu) or _reports.setdefault(gpu, _Reports(gpu))).claim(place)
    claim = claims[gpu]
    claim.place = place
    return claim


def wait(place: Place) -> None:
    """Waits for the current stream of a GPU, and raises a fault of this thread's calls."""
    c.check(c.core().kl_synchronize(context_for(place.gpu), c_void_p(place.stream())))
    for claim in _thread.claims.values():
        if claim.report.status > 0:
            claim.raise_fault("a call")


def synchronize(like: Like = "cuda") -> None:
    """Waits for the current stream of the GPU that `like` names. For the CPU it does nothing.

    Raises `BadDataError` if work queued by this thread, or by a backward pass, found bad data such as an index out of
    range. Warns of such a fault if the thread that queued the work has ended.
    """
    place = place_like(like)
    if place.gpu is not None:
        wait(place)
        if place.gpu in _reports:
            _reports[place.gpu].raise_unowned(place)
