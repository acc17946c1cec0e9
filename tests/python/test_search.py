"""The search for scales, with and without the importance of columns."""

import numpy as np
import pytest
from support import normal, same, wide

import kernlet

SEARCHED = [name for name, each in kernlet.formats().items() if each["has_search"]]
ALWAYS_SEARCHED = [name for name in SEARCHED if name.endswith("_k") or name.startswith("iq")]
# Weights have heavy tails and rows of unlike sizes, and their inputs a few large columns.
WEIGHTS = (np.random.default_rng(0).standard_t(5, (24, 512)) * 0.02 * np.exp(normal(24, 1))).astype("float32")
IMPORTANCE = np.exp(2 * normal(512, seed=1))


def loss(q, importance=1):
    return ((wide(kernlet.dequantize(q)) - WEIGHTS) ** 2 * importance).sum()


@pytest.mark.parametrize("name", sorted(set(SEARCHED) - set(ALWAYS_SEARCHED)))
def test_a_search_is_closer_than_rounding(name):
    assert loss(kernlet.quantize(WEIGHTS, name, search=True)) < loss(kernlet.quantize(WEIGHTS, name))


@pytest.mark.parametrize("name", SEARCHED)
def test_importance_lowers_the_error_that_it_weighs(name):
    weighted = kernlet.quantize(WEIGHTS, name, importance=IMPORTANCE)
    assert loss(weighted, IMPORTANCE) < loss(kernlet.quantize(WEIGHTS, name, search=True), IMPORTANCE)


@pytest.mark.parametrize("name", ["int4_grouped", "nf4", "q4_k", "iq3_s"])
def test_each_matrix_of_a_stack_has_its_own_importance(name, own):
    both = np.stack([IMPORTANCE, IMPORTANCE[::-1]])
    stacked = kernlet.dequantize(kernlet.quantize(own(WEIGHTS.reshape(2, 12, 512)), name, importance=own(both)))
    for got, matrix, importance in zip(stacked, WEIGHTS.reshape(2, 12, 512), both, strict=True):
        same(got, kernlet.dequantize(kernlet.quantize(matrix, name, importance=importance)))


@pytest.mark.parametrize("name", SEARCHED)
@pytest.mark.parametrize("importance", [np.zeros(512), np.eye(512)[3], IMPORTANCE * 1e30, IMPORTANCE * 1e-35])
def test_extreme_importance_gives_sound_weights(name, importance):
    assert loss(kernlet.quantize(WEIGHTS, name, importance=importance.astype("float32"))) < (WEIGHTS**2).sum()


@pytest.mark.parametrize("bad", [-1, np.nan, np.inf])
def test_bad_importance_is_named(bad):
    importance = IMPORTANCE.copy()
    importance[300] = bad
    with pytest.raises(kernlet.BadDataError, match=r"300.* importance"):
        kernlet.quantize(WEIGHTS, "q4_k", importance=importance)
    with pytest.raises(kernlet.InvalidArgumentError, match="importance"):
        kernlet.quantize(WEIGHTS, "q4_k", importance=IMPORTANCE[:256])
