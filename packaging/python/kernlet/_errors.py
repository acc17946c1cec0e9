"""An exception for each status of the core."""


class KernletError(Exception):
    """A failure, with the core's message."""


class InvalidArgumentError(KernletError, ValueError):
    """An argument is wrong."""


class UnsupportedError(KernletError, NotImplementedError):
    """The request is well formed, but this library or backend cannot serve it."""


class NoBackendError(KernletError, RuntimeError):
    """There is no usable driver, GPU or plugin."""


class NoMemoryError(KernletError, MemoryError):
    """Host or device memory ran out."""


class BadDataError(KernletError, ValueError):
    """The contents of an input are faulty, such as a NaN weight or a damaged file."""


class DeviceError(KernletError, RuntimeError):
    """The GPU's driver failed a request, or a fault has made the GPU unusable."""


BY_STATUS: dict[int, type[KernletError]] = {
    1: InvalidArgumentError,
    2: UnsupportedError,
    3: NoBackendError,
    4: NoMemoryError,
    5: BadDataError,
    6: DeviceError,
    8: DeviceError,
}
