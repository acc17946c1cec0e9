"""What both codecs store in an array's metadata."""

from math import isfinite

from kernlet._compress import options_for


def stored_settings(abs: float, fill: float | None, level: str) -> tuple[float, float | None]:
    """Checks the settings, and returns them as JSON can hold them. A non-finite `fill` is dropped: it needs no help."""
    options = options_for(abs, None, None, fill, level)
    return options.bound, options.fill if fill is not None and isfinite(options.fill) else None
