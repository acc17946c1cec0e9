"""One call of the core: its operands, which must be on one device, its stream and its scratch."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from ctypes import Structure, byref, c_uint64, c_void_p
from typing import Any, NamedTuple

from kernlet import _c as c
from kernlet._contexts import context_for, context_on
from kernlet._errors import InvalidArgumentError
from kernlet._faults import begin_call, wait
from kernlet._places import HOST, Place, place_of
from kernlet._views import NUMBERS, Array, Shape, View, dtype_name, host_buffer


class Request(NamedTuple):
    """A call that has passed Python's checks. `arguments` are those between the context and the kl_call."""

    function: str
    place: Place
    arguments: tuple[Any, ...]
    inputs: Sequence[View] = ()
    results: Sequence[View] = ()


_waits = ContextVar("waits", default=True)
_dry_run: ContextVar[list[Request] | None] = ContextVar("dry_run", default=None)


@contextmanager
def without_waiting() -> Iterator[None]:
    """Within this block, calls on a GPU are only queued, and a later call raises their faults."""
    token = _waits.set(False)
    try:
        yield
    finally:
        _waits.reset(token)


def dry_run(work: Callable[..., object], *arguments: Any) -> Request:
    """Calls `work`, and returns the one call that it would have made of the core. Its results are left unwritten."""
    requests: list[Request] = []
    token = _dry_run.set(requests)
    try:
        work(*arguments)
    finally:
        _dry_run.reset(token)
    (request,) = requests
    return request


def by_reference(arguments: tuple[Any, ...]) -> list[Any]:
    return [byref(each) if isinstance(each, Structure) else each for each in arguments]


def _scratch_of(function: str, context: c_void_p, *arguments: Any) -> int:
    needed = c_uint64()
    c.check(getattr(c.core(), f"{function}_scratch")(context, *by_reference(arguments), byref(needed)))
    return needed.value


class Call:
    """Collects the operands of one call. The first input decides the library and the device of the results.

    It holds every operand until it is itself dropped. On a GPU that may be before the work is done, which is safe since
    the work is on the stream that the library's allocator orders its memory by.
    """

    def __init__(self, *, is_differentiable: bool = False) -> None:
        self.place: Place = HOST
        self._first: str | None = None
        self._held: list[View] = []
        self._results: list[View] = []
        self._is_differentiable = is_differentiable

    def view(
        self,
        name: str,
        array: Array,
        types: Collection[str] = NUMBERS,
        *,
        by_columns: bool = False,
        by_rows: bool = False,
        alignment: int = 1,
    ) -> View:
        """Views an input. It is copied unless it is contiguous and on a GPU aligned.

        `by_columns` also allows column-major order, and `by_rows` contiguous rows that are apart.
        """
        place = place_of(name, array)
        self._join(name, place)
        view = place.view(name, array)
        dtype_name(f"{name}'s type", view.dtype, types)
        if self._is_differentiable and place.needs_gradient(array):
            raise InvalidArgumentError(
                f"{name} requires a gradient, which would be lost; detach it, or use kernlet.torch"
            )
        is_packed = view.is_packed or (by_columns and view.is_packed_by_columns) or (by_rows and view.has_packed_rows)
        if not is_packed or (view.gpu is not None and view.address % alignment):
            view = place.view(name, place.packed_copy(view.array))
        self._held.append(view)
        return view

    def host_view(self, name: str, array: Array) -> View:
        """Views an input for a function that reads only host memory."""
        view = on_the_host(self.view(name, array), self.place)
        self._held.append(view)
        return view

    def _join(self, name: str, place: Place) -> None:
        if self._first is None:
            self._first, self.place = name, place
        elif place.gpu != self.place.gpu:
            raise InvalidArgumentError(f"{name} is on {place}, but {self._first} is on {self.place}")
        elif place.gpu is not None and place.library != self.place.library:
            raise InvalidArgumentError(
                f"{name} is of {place.library}, but {self._first} is of {self.place.library}, with other streams"
            )

    def optional(self, name: str, array: Array | None, types: Collection[str] = NUMBERS) -> c.Tensor:
        return c.Tensor() if array is None else self.view(name, array, types).tensor(name)

    def result(self, shape: Shape, dtype: str) -> View:
        """Allocates an output. Call it in the order in which the core's function takes its outputs."""
        self._results.append(self.place.empty(shape, dtype))
        return self._results[-1]

    def run(self, function: str, *arguments: Any, can_fault: bool = True, lends_scratch: bool = True) -> None:
        """Calls the core's function. `arguments` are those between the context and the kl_call.

        Scratch on a GPU comes from the operands' library, or without `lends_scratch` from the core, within its limit.
        """
        if (requests := _dry_run.get()) is not None:
            requests.append(Request(function, self.place, arguments, self._held, self._results))
            return
        context = context_for(self.place.gpu)
        settings = c.Call(stream=self.place.stream())
        if (claim := begin_call(self.place)) is not None:
            settings.report = claim.call.report
            if lends_scratch and (needed := _scratch_of(function, context, *arguments)):
                self._held.append(self.place.empty((needed,), "uint8"))
                settings.scratch = c.Buffer(self._held[-1].address, needed)
        c.check(getattr(c.core(), function)(context, *by_reference(arguments), byref(settings)))
        _finish(self.place, can_fault)


def _finish(place: Place, can_fault: bool) -> None:
    if place.gpu is None:
        return
    if not place.shares_its_stream or (can_fault and _waits.get() and not place.is_capturing()):
        wait(place)


def copy(source: View, target: View, place: Place) -> None:
    """Copies the bytes of packed views. `place` is that of the one on a GPU, if any is."""
    context = context_on("cpu") if place.gpu is None else context_for(place.gpu)
    tensors = (byref(each.as_bytes().tensor()) for each in (source, target))
    c.check(c.core().kl_copy(context, *tensors, byref(c.Call(stream=place.stream()))))
    _finish(place, can_fault=False)


def on_the_host(view: View, place: Place) -> View:
    if place.gpu is None:
        return view
    target = host_buffer(view.shape, view.dtype)
    copy(view, target, place)
    return target


def from_the_host(view: View, place: Place) -> Array:
    """Copies a host view to a new array in `place`."""
    target = place.empty(view.shape, view.dtype)
    copy(view, target, place)
    return target.array


def moved(name: str, array: Array, place: Place) -> Array:
    """Returns the array itself if it is in `place`, and otherwise a copy there."""
    call = Call()
    view = call.view(name, array)
    if (call.place.library, call.place.gpu) == (place.library, place.gpu):
        return array
    return from_the_host(on_the_host(view, call.place), place)


def widened(view: View) -> Array:
    """Converts a host view of bfloat16, which NumPy lacks, to float32."""
    bits = HOST.empty(view.shape, "uint16")
    copy(view, bits, HOST)
    wide = bits.array.astype("uint32")
    wide <<= 16
    return wide.view("float32")
