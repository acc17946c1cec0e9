"""The msm add-on against PARI, arkworks and the public vectors. With KERNLET_DEVICE=cuda, a GPU does the work."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from curves import GROUPS, group_named

import kernlet
from kernlet import msm


@pytest.fixture(params=GROUPS, ids="-".join)
def group(request):
    return group_named(*request.param)


@pytest.fixture
def vectors():
    if "KERNLET_TEST_DATA" not in os.environ:
        pytest.skip("it needs KERNLET_TEST_DATA")
    return Path(os.environ["KERNLET_TEST_DATA"]) / "msm"


@pytest.fixture
def limited():
    yield lambda limit: kernlet.configure(memory_limit=limit)
    kernlet.configure()


def encoded(group, points, encoding="montgomery"):
    return b"".join(group.encode(each, encoding) for each in points)


def small_order_points(group):
    """Those of order 2 and 3 have a coordinate of 0, as infinity has in memory."""
    zero, minus_one = (0,) * group.degree, (group.p - 1, 0)[: group.degree]
    found = [group.point_at(zero), group.point_at(minus_one)]
    return [each for each in found if each and group.times(6, each) is None]


def many_terms(group, shape):
    """Gives scalars, points, and their sums. The points are drawn from a few known multiples of one."""
    generator = np.random.default_rng(1)
    factors = np.array([0, *range(-300, 301)])
    table = np.frombuffer(encoded(group, [group.times(int(each), group.base) for each in factors]), "uint8")
    drawn = generator.integers(len(factors), size=shape[-1])
    scalars = generator.integers(256, size=(*shape, 32), dtype="uint8")
    columns = np.einsum("...nb,n->...b", scalars, factors[drawn]).reshape(-1, 32)
    totals = [sum(int(each) << 8 * byte for byte, each in enumerate(row)) for row in columns]
    sums = encoded(group, [group.times(each % group.r, group.base) for each in totals])
    return scalars, table.reshape(len(factors), -1)[drawn], sums


def test_sums_of_awkward_terms_are_paris(group):
    chance = random.Random(1)
    one, other, stray = group.base, group.times(chance.randrange(group.r), group.base), group.any_point()
    pool = [one, other, group.times(-1, one), None, stray, group.times(-1, stray), *small_order_points(group)]
    numbers = [0, 1, 2, group.r - 1, group.r, group.r + 1, 2**255, 2**256 - 1, chance.getrandbits(256)]
    for count in (0, 1, 2, 3, 9, 70):
        scalars = [chance.choice([*numbers, chance.getrandbits(256)]) for _ in range(count)]
        points = chance.choices(pool, k=count)
        expected = group.encode(group.sum(scalars, points), "montgomery")
        assert bytes(msm.msm(scalars, encoded(group, points), **group.names)) == expected
        table = msm.prepare(encoded(group, points), budget=5 * len(encoded(group, points)), **group.names)
        assert bytes(msm.msm(scalars, table)) == expected


@pytest.mark.parametrize("count", [2, 3, 200])
def test_equal_terms_double_and_opposite_ones_cancel(group, count):
    scalar = random.Random(count).getrandbits(256)
    for point in (group.base, *small_order_points(group)):
        total = msm.msm([scalar] * count, encoded(group, [point]) * count, **group.names)
        assert bytes(total) == group.encode(group.times(scalar * count, point), "montgomery")
        both = encoded(group, [point, group.times(-1, point)]) * count
        assert bytes(msm.msm([scalar] * 2 * count, both, **group.names)) == group.encode(None, "montgomery")


@pytest.mark.parametrize("curve", ["bn254", "bls12-377"])
def test_a_million_and_three_terms(curve):
    group = group_named(curve, "g1")
    scalars, points, expected = many_terms(group, (1_000_003,))
    assert bytes(msm.msm(scalars, points, curve)) == expected


def test_a_batch_under_a_limit_of_one_mebibyte(group, limited):
    scalars, points, expected = many_terms(group, (13, 701))
    limited("1MiB")
    assert bytes(msm.msm(scalars, points, **group.names)) == expected
    assert bytes(msm.msm(scalars, np.tile(points, (13, 1, 1)), **group.names)) == expected


def test_every_encoding_is_read_and_written(group):
    points = [group.times(each, group.base) for each in (1, -1, 0, 2, 3, 4, 5)]
    in_memory = encoded(group, points)
    for name in group.encodings():
        assert bytes(msm.convert(encoded(group, points, name), encoding=name, **group.names)) == in_memory, name
        total = msm.msm(range(7), encoded(group, points, name), encoding=name, **group.names)
        assert bytes(total) == group.encode(group.sum(range(7), points), name), name
    for name in (*group.encodings(), "jacobian", "projective"):
        assert bytes(msm.convert(in_memory, output=name, **group.names)) == encoded(group, points, name), name


def test_scalars_in_every_encoding(group):
    scalars, points = [5, group.r - 2, 2**200], [group.times(each, group.base) for each in (1, 2, 3)]
    stored = {
        "little": [each.to_bytes(32, "little") for each in scalars],
        "big": [each.to_bytes(32, "big") for each in scalars],
        "montgomery": [((each << 256) % group.r).to_bytes(32, "little") for each in scalars],
    }
    for name, data in stored.items():
        total = msm.msm(b"".join(data), encoded(group, points), scalar_encoding=name, output="eip", **group.names)
        assert bytes(total) == group.encode(group.sum(scalars, points), "eip")


def test_generate_gives_multiples_of_a_point_of_the_subgroup(group):
    multiples = msm.generate([1, 2**256 - 1, group.r], **group.names)
    data = bytes(msm.convert(multiples[:1], output="plain", check_subgroup=True, **group.names))
    numbers = [int.from_bytes(data[at : at + group.size], "little") for at in range(0, len(data), group.size)]
    generator = (tuple(numbers[: group.degree]), tuple(numbers[group.degree :]))
    assert bytes(multiples) == encoded(group, [generator, group.times(2**256 - 1, generator), None])


def test_arrays_of_limbs_with_strides(own):
    group = group_named("bls12-377", "g1")
    scalars, points, expected = many_terms(group, (2, 50))
    structs = np.concatenate([points, np.full((50, 8), 0xEE, "uint8")], 1)
    total = msm.msm(own(scalars.view("int32")), own(structs.view("int32"))[:, :24], "bls12-377")
    assert type(total) is type(own(scalars))
    assert bytes(np.array(total.tolist(), "uint8")) == expected


def test_prepared_points_fit_their_budget_and_serve_a_batch():
    group = group_named("bn254", "g1")
    scalars, points, expected = many_terms(group, (3, 300))
    for copies, budget in ((1, points.nbytes), (2, 3 * points.nbytes - 1), (7, 7 * points.nbytes), (33, 1 << 40)):
        prepared = msm.prepare(points, "bn254", budget=budget)
        assert prepared.table.nbytes == copies * points.nbytes
        assert bytes(msm.msm(scalars, prepared)) == expected
    with pytest.raises(kernlet.InvalidArgumentError, match="one copy of the points takes 19200"):
        msm.prepare(points, "bn254", budget=19199)
    with pytest.raises(kernlet.InvalidArgumentError, match="prepared for bn254"):
        msm.msm(scalars, prepared, "bls12-381")


def test_the_first_bad_point_is_named(group):
    def refuses(bad, encoding, cause, **options):
        good = group.encode(group.base, encoding)
        with pytest.raises(kernlet.BadDataError, match=f"point 2 {cause}"):
            msm.msm([1, 1, 0, 1, 1], good * 2 + bad + good + bad, encoding=encoding, **group.names, **options)

    x, y = group.base
    for name in ("montgomery", "plain", "eip", "gnark-uncompressed"):
        refuses(group.encode((y, x), name), name, "is not on the curve")
    refuses(group.encode(group.base, "plain"), "montgomery", "is not on the curve")
    refuses(group.encode(((group.p, *x[1:]), y), "eip"), "eip", "has a coordinate that is not below the modulus")
    nowhere = next(each for low in range(2, 99) if not group.point_at(each := (low, *x[1:])))
    refuses(group.encode((nowhere, y), "arkworks"), "arkworks", "is not on the curve", trusted=True)
    refuses(group.encode(None, "gnark")[:-1] + b"\1", "gnark", "has flags")
    refuses(group.encode(group.base, "gnark-uncompressed")[: group.size * group.degree], "gnark", "has flags")
    if group.cofactor == 1:
        return
    torsion = group.times(group.r, group.any_point())
    for stray in (group.any_point(), torsion, *small_order_points(group)):
        refuses(group.encode(stray, "gnark"), "gnark", "is on the curve, but not in the subgroup")
        refuses(group.encode(stray, "plain"), "plain", "is on the curve, but not in the subgroup", check_subgroup=True)
        taken = msm.convert(group.encode(stray, "gnark"), encoding="gnark", trusted=True, **group.names)
        assert bytes(taken) == group.encode(stray, "montgomery")


@pytest.mark.parametrize("curve", ["bn254", "bls12-381", "bls12-377"])
def test_roots_in_g2_that_lie_on_an_axis(curve):
    """x^3 + b then has no c1, which takes its own way through the square root."""
    group = group_named(curve, "g2")
    for point in group.points_with_real_y_squared():
        taken = msm.convert(group.encode(point, "gnark"), encoding="gnark", trusted=True, **group.names)
        assert bytes(taken) == group.encode(point, "montgomery")


@pytest.mark.parametrize(
    ("scalars", "points", "options", "message"),
    [
        ([1, 2], bytes(64), {}, "2 scalars for 1 points"),
        ([1], bytes(65), {}, "expected a multiple of 64"),
        ([-1], bytes(64), {}, "scalar 0 is negative"),
        ([1.5], bytes(64), {}, "expected integers"),
        (np.ones(4, "int64"), bytes(64), {}, "a row of limbs"),
        ([1], bytes(64), {"encoding": "sec1"}, "expected montgomery"),
        ([1], bytes(32), {"encoding": "zcash"}, "three spare bits"),
        ([1], bytes(64), {"scalar_encoding": "big"}, "integers have no encoding"),
    ],
)
def test_bad_arguments_are_named(scalars, points, options, message):
    with pytest.raises((kernlet.InvalidArgumentError, TypeError), match=message):
        msm.msm(scalars, points, "bn254", **options)


@pytest.mark.parametrize("name", ["g1", "g2"])
def test_sums_are_arkworks(name):
    arkworks = pytest.importorskip("py_arkworks_bls12381")
    kind, chance = getattr(arkworks, f"{name.upper()}Point"), random.Random(1)
    points = [kind() * arkworks.Scalar(chance.getrandbits(60)) for _ in range(500)]
    scalars = [chance.randrange(group_named("bls12-381", "g1").r) for _ in points]
    expected = kind.multiexp_unchecked(points, [arkworks.Scalar(each) for each in scalars])
    data = b"".join(bytes(each.to_compressed_bytes()) for each in points)
    total = msm.msm(scalars, data, "bls12-381", group=name, encoding="arkworks")
    assert bytes(total) == bytes(expected.to_compressed_bytes())


@pytest.mark.parametrize(("name", "file"), [("g1", "bls12_381_g1_msm.json"), ("g2", "bls12_381_g2_mul.json")])
def test_the_vectors_of_eip_2537(vectors, name, file):
    cases = json.loads((vectors / file).read_text())
    assert cases
    for case in cases:
        terms = np.frombuffer(bytes.fromhex(case["Input"]), "uint8").reshape(-1, 128 * int(name[1]) + 32)
        total = msm.msm(terms[:, -32:], terms[:, :-32], "bls12-381", group=name, encoding="eip", scalar_encoding="big")
        assert bytes(total).hex() == case["Expected"], case["Name"]


def command(*arguments):
    return subprocess.run([sys.executable, "-m", "kernlet", *map(str, arguments)], capture_output=True, text=True)


def test_kzg_commitments(vectors):
    points, order = vectors / "kzg_g1_lagrange.bin", group_named("bls12-381", "g1").r
    known = [each["commitment"] for each in json.loads((vectors / "kzg_commitments.json").read_text()).values()]
    finished = command("msm", points, vectors / "kzg_blob_2.bin", "--curve", "bls12-381")
    assert (finished.returncode, finished.stdout) == (0, known.pop(2) + "\n")
    blob = np.frombuffer((vectors / "kzg_blob_3.bin").read_bytes(), "uint8").reshape(-1, 32)
    blobs = [[0] * 4096, [2] * 4096, [int.from_bytes(each) for each in blob], [order - 1] * 4096]
    blobs.append([int(index == 3211) for index in range(4096)])
    assert [bytes(each).hex() for each in msm.msm(blobs, points.read_bytes(), "bls12-381", encoding="zcash")] == known


def test_the_command(tmp_path):
    group = group_named("bn254", "g2")
    points, scalars = tmp_path / "points", tmp_path / "scalars"

    def run(given_points, given_scalars, *options):
        points.write_bytes(given_points)
        scalars.write_bytes(given_scalars)
        return command("msm", points, scalars, "--curve", "BN254", "--group", "g2", *options)

    good, stray, seven = group.encode(group.base, "gnark"), group.any_point(), (7).to_bytes(32, "big")
    assert run(good * 2, seven * 2).stdout == group.encode(group.times(14, group.base), "gnark").hex() + "\n"
    assert run(b"", b"").stdout == group.encode(None, "gnark").hex() + "\n"
    trusted = json.loads(run(group.encode(stray, "gnark"), seven, "--trusted", "--json").stdout)
    assert (trusted["terms"], trusted["sum"]) == (1, group.encode(group.times(7, stray), "gnark").hex())
    for finished, message in (
        (
            run(good + group.encode(stray, "gnark"), seven * 2),
            f"{points}: point 1 is on the curve, but not in the subgroup",
        ),
        (run(good, seven * 2), "it has 2 scalars, but"),
        (run(good + b"\n", seven), "it has 65 bytes; expected a multiple of 64"),
    ):
        assert (finished.returncode, finished.stdout) == (1, "")
        assert message in finished.stderr
    assert command("msm", points, scalars, "--curve", "secp256k1").returncode == 2
    timed = json.loads(command("bench", "msm", "--curve", "bn254", "--terms", "100", "--batch", "2", "--json").stdout)
    assert [(each["curve"], each["batch"], each["terms"]) for each in timed["msm"]] == [("bn254", 2, 100)]
