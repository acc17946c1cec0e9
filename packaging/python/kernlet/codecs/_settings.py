"""What both codecs store in an array's metadata."""

from math import isfinite

from kernlet._compress import options_for


def stored_settings(abs: float, fill: float | None) -> tuple[float, float | None]:
    """Checked, and as JSON takes them. A fill value that is not finite comes back exactly in any case."""
    options = options_for(abs, None, None, fill)
    return options.bound, options.fill if fill is not None and isfinite(options.fill) else None
