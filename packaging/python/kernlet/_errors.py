"""An exception for each status of the core."""


class KernletError(Exception):
    """The base class of kernlet's errors. The message names the cause."""


class InvalidArgumentError(KernletError, ValueError):
    """An argument has a wrong value or shape, or is on the wrong device. It is also a `ValueError`."""


class UnsupportedError(KernletError, NotImplementedError):
    """The request is valid, but this release or backend cannot serve it. It is also a `NotImplementedError`."""


class NoBackendError(KernletError, RuntimeError):
    """A GPU was asked for, and there is no usable driver, GPU or plugin. It is also a `RuntimeError`."""


class NoMemoryError(KernletError, MemoryError):
    """Host or device memory ran out. It is also a `MemoryError`."""


class BadDataError(KernletError, ValueError):
    """An input holds bad data, such as a NaN weight or a damaged file. It is also a `ValueError`."""


class DeviceError(KernletError, RuntimeError):
    """The GPU's driver failed a request, or a fault has made the GPU unusable. It is also a `RuntimeError`."""


BY_STATUS: dict[int, type[KernletError]] = {
    1: InvalidArgumentError,
    2: UnsupportedError,
    3: NoBackendError,
    4: NoMemoryError,
    5: BadDataError,
    6: DeviceError,
    8: DeviceError,
}
