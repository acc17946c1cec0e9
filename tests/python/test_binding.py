"""The binding against the C API's stored description, and what importing it does."""

import ctypes
import os
import re
import subprocess
import sys

import pytest
from support import ROOT

import kernlet
from kernlet import _c, _encodings, _errors

FACTS = (ROOT / "packaging/api/facts.txt").read_text()
CONSTANTS = {name: int(value) for name, value in re.findall(r"^KL_(\w+) (\S+)$", FACTS, re.MULTILINE)}
STRUCTS = {
    "kl" + re.sub("[A-Z]", lambda capital: "_" + capital[0].lower(), name): kind
    for name, kind in vars(_c).items()
    if isinstance(kind, type) and issubclass(kind, ctypes.Structure) and name not in ("Structure", "Sized")
}
HEADERS = "".join(path.read_text() for path in (ROOT / "core/include/kernlet").glob("*.h"))
PLANNED = ["kl_quantize", "kl_dequantize", "kl_gather", "kl_matmul", "kl_compress", "kl_decompress", "kl_optimize"]
PLANNED += ["kl_spmm", "kl_sddmm", "kl_sparse_softmax", "kl_sparse_attention"]


def declared_types(function):
    """The types of a function's parameters, without spaces."""
    (parameters,) = re.findall(rf"KL_API kl_status {function}\(([^)]*)\)", HEADERS)
    return [re.sub(r"\w+$|\s", "", each) for each in parameters.split(",")]


@pytest.mark.parametrize("name", STRUCTS)
def test_a_struct_has_the_fields_of_its_header(name):
    wanted = []
    for field in re.findall(rf"^struct {name} \d+ (.*)$", FACTS, re.MULTILINE):
        kind, label, count = re.match(r"(.*?) \(?\*?(\w+)(?:\[KL_(\w+)\])?(?:\).*)?$", field).groups()
        kind = "int32_t" if kind == "kl_status" else kind
        item = ctypes.c_void_p if "*" in field else STRUCTS.get(kind) or getattr(ctypes, "c_" + kind.removesuffix("_t"))
        wanted.append((label, item * CONSTANTS[count] if count else item))
    fields = [field for base in reversed(STRUCTS[name].__mro__) for field in vars(base).get("_fields_", ())]
    is_pointer = lambda kind: issubclass(kind, ctypes.c_char_p | ctypes._Pointer)  # noqa: E731
    assert [(label, ctypes.c_void_p if is_pointer(kind) else kind) for label, kind in fields] == wanted


def test_constants_are_those_of_the_headers():
    ours = {name: value for name, value in vars(_c).items() if name.isupper() and isinstance(value, int)}
    ours |= {f"PART_{part.upper()}": role for role, part in enumerate(_encodings.PARTS)}
    ours |= {re.sub("loat|nt|fn", "", name.replace("uint", "u")).upper(): code for name, code in _c.DTYPES.items()}
    assert ours == {name: CONSTANTS[name] for name in ours}
    assert CONSTANTS["BLOCK_WHOLE"] == kernlet.WHOLE
    assert _errors.BY_STATUS[CONSTANTS["NO_MEMORY"]] is kernlet.NoMemoryError


@pytest.mark.parametrize(
    ("function", "parameters"),
    [
        ("kl_plan_launch", "kl_plan*, void*const*, int64_t, const kl_call*"),
        ("kl_optimize_launch", "kl_plan*, void*const*, int64_t, const kl_optimize_options*, const kl_call*"),
        ("kl_plan_scratch", "kl_plan*, uint64_t*"),
        ("kl_plan_destroy", "kl_plan*"),
    ],
)
def test_a_function_of_plans_takes_what_the_binding_passes(function, parameters):
    assert hasattr(_c.core(), function)
    assert declared_types(function) == parameters.replace(" ", "").split(",")


@pytest.mark.parametrize("function", PLANNED)
def test_a_plan_is_made_from_the_arguments_of_the_plain_call(function):
    assert hasattr(_c.core(), f"{function}_plan")
    assert declared_types(f"{function}_plan") == [*declared_types(function)[:-1], "constkl_plan_options*", "kl_plan**"]


def test_every_public_name_exists():
    assert all(hasattr(kernlet, name) for name in kernlet.__all__)
    assert not hasattr(kernlet, "nonsense")


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_host_arrays_need_only_numpy_and_leave_the_driver_alone():
    program = """
import sys, kernlet
assert "numpy" not in sys.modules
import numpy
kernlet.decompress(kernlet.compress(kernlet.dequantize(kernlet.quantize(numpy.ones(64, "f"), "nf4")), abs=0))
assert not {"torch", "scipy", "jax", "ml_dtypes"} & set(sys.modules)
assert "libcuda" not in open("/proc/self/maps").read()
"""
    environment = os.environ | {"LD_LIBRARY_PATH": os.environ.get("KERNLET_FAKE_DRIVER", "")}
    subprocess.run([sys.executable, "-c", program], check=True, env=environment)


def test_a_bad_setting_is_refused_and_changes_nothing():
    with pytest.raises(kernlet.InvalidArgumentError, match="lots"):
        kernlet.configure(memory_limit="lots")
    with pytest.raises(kernlet.InvalidArgumentError, match="threads"):
        kernlet.configure(threads=-1)
    assert "devices" in kernlet.describe_system()


def test_device_arrays_on_the_fake_driver():
    """In a process of its own, since one loads only one driver."""
    plugins = {each["name"] for each in kernlet.describe_system()["plugins"]}
    if "KERNLET_FAKE_DRIVER" not in os.environ or not {"sm80", "sm90"} <= plugins:
        pytest.skip("it needs the fake driver, sm80 and sm90")
    environment = os.environ | {"LD_LIBRARY_PATH": os.environ["KERNLET_FAKE_DRIVER"], "FAKE_CUDA": "gpus=8.0,9.0,6.1"}
    arguments = ["-m", "pytest", "-q", "-p", "no:cacheprovider", ROOT / "tests/python/on_fake_gpus.py"]
    subprocess.run([sys.executable, *arguments], check=True, env=environment)
