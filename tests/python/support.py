import subprocess
import sys
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests/data"


def versions_of_example(name):
    """Today's file, and each release's that differs from it."""
    paths = [*sorted(DATA.glob(f"api/*/examples/{name}")), ROOT / "docs/examples" / name]
    return list({path.read_bytes(): path for path in paths}.values())


def normal(*shape, seed=0, dtype="float32"):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


def wide(array):
    """As float64 of NumPy, from any library."""
    if hasattr(array, "detach"):
        return array.detach().double().cpu().numpy()
    return np.asarray(array.get() if hasattr(array, "get") else array).astype("float64")


def distance(got, wanted):
    got, wanted = wide(got), wide(wanted)
    assert got.shape == wanted.shape
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


def same(got, wanted):
    np.testing.assert_array_equal(wide(got), wide(wanted), strict=True)


def command(*arguments):
    subprocess.run([sys.executable, "-m", "kernlet", *map(str, arguments), "--device", "cpu"], check=True)
