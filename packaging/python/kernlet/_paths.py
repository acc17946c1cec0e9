"""Where the package holds its native files."""

import os


def install_prefix() -> str:
    """The folder that holds bin, include and lib, as for CMAKE_PREFIX_PATH."""
    return os.path.dirname(os.path.abspath(__file__))


def path_of(library: str) -> str:
    inside = ("bin", f"{library}.dll") if os.name == "nt" else ("lib", f"lib{library}.so.0")
    return os.path.join(install_prefix(), *inside)


def library_path() -> str:
    """The core's shared library."""
    return path_of("kernlet")
