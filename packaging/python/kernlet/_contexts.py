"""The process's contexts. Each is made on first use and never destroyed, since a captured graph may rely on it."""

import os
from collections.abc import Mapping
from ctypes import byref, c_void_p
from functools import cache
from typing import Any

from kernlet import _c as c
from kernlet._errors import InvalidArgumentError

_Options = tuple[tuple[str, bytes | int], ...]
_Path = str | os.PathLike[str]


class Settings:
    """The arguments of the latest call of `configure`."""

    host_device: str | None = None
    options: _Options = ()
    changes = 0  # A plan is used only while this count is what it was when the plan was made.


_contexts: dict[tuple[str, _Options], c_void_p] = {}


def context_on(device: str) -> c_void_p:
    key = (device, Settings.options)
    if key not in _contexts:
        made = c_void_p()
        options = c.ContextOptions(device=c.text("device", device), **dict(key[1]))
        c.check(c.core().kl_context_create(byref(options), byref(made)))
        if _contexts.setdefault(key, made) is not made:  # Another thread was first.
            c.check(c.core().kl_context_destroy(made))
    return _contexts[key]


def context_for(gpu: int | None) -> c_void_p:
    if gpu is not None:
        return context_on(f"cuda:{gpu}")
    return context_on(Settings.host_device or ("auto" if os.environ.get("KERNLET_DEVICE") else "cpu"))


def configure(
    *,
    device: str | None = None,
    memory_limit: str | int | None = None,
    threads: int | None = None,
    cpu: str | None = None,
    plugin: _Path | None = None,
    plugin_path: _Path | None = None,
    cache_path: _Path | None = None,
    nvrtc: _Path | None = None,
    tuning: _Path | None = None,
) -> None:
    """Sets the options of all later calls, on every thread.

    An option that you leave out goes back to its environment variable, such as `KERNLET_THREADS`, or to its default. If
    the call fails, the earlier options stay.

    Args:
        device: Where arrays in host memory are computed: "cpu" (the default), "cuda", "cuda:N" or "auto". Arrays on a
            GPU are always computed on that GPU.
        memory_limit: The most GPU memory that kernlet holds for scratch and staging, in bytes or as in "2GiB" or "50%".
        threads: The number of CPU threads. The default is one for each usable core.
        cpu: The highest instruction set to use, such as "scalar" or "avx2".
        plugin: The name or path of the GPU plugin to use.
        plugin_path: Folders to search for plugins, separated as in `PATH`.
        cache_path: The folder for tuning files, and for the kernels that the jit plugin has compiled.
        nvrtc: The NVRTC library for the jit plugin, or its folder.
        tuning: A file that `kernlet tune` wrote, a folder of them, or `"none"`.
    """
    paths = {"plugin": plugin, "plugin_path": plugin_path, "cache_path": cache_path, "nvrtc": nvrtc, "tuning": tuning}
    texts = {name: None if path is None else os.fspath(path) for name, path in paths.items()}
    texts |= {"cpu": cpu, "memory_limit": None if memory_limit is None else str(memory_limit)}
    options: dict[str, bytes | int] = {name: c.text(name, text) for name, text in texts.items() if text is not None}
    if threads is not None:
        if c.integer("threads", threads) < 1:
            raise InvalidArgumentError(f"threads is {threads}; expected at least 1")
        options["threads"] = threads
    before = Settings.host_device, Settings.options
    Settings.host_device, Settings.options = device, tuple(options.items())
    try:
        context_for(None)
    except BaseException:
        Settings.host_device, Settings.options = before
        raise
    finally:
        Settings.changes += 1


def describe_system() -> dict[str, Any]:
    """Returns a dict that describes the driver, the GPUs and the plugins, as `kernlet doctor --json` does."""
    return dict(c.read_json(c.core().kl_describe, context_on("cpu"), b"system"))


@cache
def formats() -> Mapping[str, Mapping[str, Any]]:
    """Returns a mapping from each quantized format's name to its properties.

    A tensor's last axis must be a multiple of the format's "column_multiple". Its "encoder" is "everywhere", or None
    for a format that kernlet only reads. "has_search" says whether `quantize` can search for its scales.
    """
    return {each["name"]: each for each in c.read_json(c.core().kl_describe, None, b"formats")["formats"]}
