"""What holds for every instruction set and number of threads."""

import numpy as np
import pytest
import scipy.sparse
from support import distance, normal, same

import kernlet

SETS = ["scalar", "neon", "avx2", "avx512"]  # One that the processor lacks gives the best below it.


@pytest.fixture(autouse=True)
def _defaults_afterwards():
    yield
    kernlet.configure()


@pytest.mark.parametrize("cpu", SETS)
def test_results_do_not_depend_on_the_threads(cpu):
    w, b = normal(700, 512), normal(512, 70)
    weights = [w, *(kernlet.quantize(w, format) for format in ("nf4", "q4_0"))]
    a = scipy.sparse.csr_array(w * (w > 1))

    def results(threads):
        kernlet.configure(threads=threads, cpu=cpu)
        found = [kernlet.spmm(a, b), kernlet.spmm(a, b[:, 0]), kernlet.sddmm(normal(700, 70), b, a).data]
        found.append(kernlet.compress(w, rms=0.01))
        for q in weights:
            for tokens in (1, 5, 40):
                found.append(kernlet.matmul(normal(tokens, 512), q, x_format="q8_0"))
                found.append(kernlet.matmul(normal(tokens, 700), q, transpose=True))
        return found

    for got, wanted in zip(results(7), results(1), strict=True):
        same(got, wanted)


@pytest.mark.parametrize(
    "format", [name for name, each in kernlet.formats().items() if each["encoder"] == "everywhere"]
)
def test_every_instruction_set_writes_the_same_bytes(format):
    """Small integers tie, and the rows' sizes reach from the subnormal numbers up."""
    steps = np.random.default_rng(0).integers(-9, 10, (24, 256)).astype("float32")
    steps[::3], steps[1::6] = np.abs(steps[::3]), -np.abs(steps[1::6])
    w = np.concatenate([steps, normal(24, 256)]) * np.tile(np.logspace(-42, 3, 24, dtype="float32"), 2)[:, None]

    def parts(cpu):
        kernlet.configure(cpu=cpu)
        q = kernlet.quantize(w, format)
        return [each.tobytes() for each in (*q.parts.values(), kernlet.dequantize(q), kernlet.dequantize(q, "float16"))]

    assert all(parts(cpu) == parts("scalar") for cpu in SETS[1:])


@pytest.mark.parametrize("cpu", SETS)
@pytest.mark.parametrize("tokens", [3, 20])
@pytest.mark.parametrize("format", ["q4_0", "q4_k", "q8_0"])
def test_x_is_rounded_only_when_asked_and_at_any_size(format, tokens, cpu):
    kernlet.configure(cpu=cpu)
    q, x = kernlet.quantize(normal(20, 512), format), normal(tokens, 512, seed=1)
    exact = x.astype("float64") @ kernlet.dequantize(q).T
    assert distance(kernlet.matmul(x, q), exact) < 1e-6
    for size in (1e-25, 1, 1e25):
        assert 1e-3 < distance(kernlet.matmul(x * size, q, x_format="q8_0"), exact * size) < 1e-2
    x[0], x[1, 100] = 0, np.inf
    y = kernlet.matmul(x, q, x_format="q8_0")
    assert not y[0].any()
    assert np.isnan(y[1]).all()
    assert np.isfinite(y[2:]).all()


def test_the_longest_integer_sums_are_exact():
    a = kernlet.to_sparse(np.full((2, 70_001), 255, "uint8"))
    for top, dtype in ((255, "uint8"), (65535, "uint16")):
        b = np.full((70_001, 3), top, dtype)
        assert (kernlet.spmm(a, b) == 70_001 * 255 * top).all()
        assert kernlet.sddmm(b.T, b.T, kernlet.to_sparse(np.eye(3))).values.tolist() == [70_001 * top * top] * 3
