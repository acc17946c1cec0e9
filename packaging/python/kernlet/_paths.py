"""Where the package holds its native files."""

import os


def install_prefix() -> str:
    """Returns the folder that holds the package's bin, include and lib folders, as `CMAKE_PREFIX_PATH` takes it."""
    return os.path.dirname(os.path.abspath(__file__))


def path_of(library: str) -> str:
    inside = ("bin", f"{library}.dll") if os.name == "nt" else ("lib", f"lib{library}.so.0")
    return os.path.join(install_prefix(), *inside)


def library_path() -> str:
    """Returns the path of the shared library that has the C API, for loading it through an FFI."""
    return path_of("kernlet")
