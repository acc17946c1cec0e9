"""The msm add-on's oracle. PARI does the arithmetic, and the encodings are written from their makers' descriptions.

A point is None for infinity, or (x, y), where each is a tuple of one integer in G1 and of two in G2.
"""

import random
from functools import cache

from cypari import pari

# The seed z, b, u^2, and the twist's b as PARI reads it. p and r follow from the seed.
_FACTS = {
    "bn254": (0x44E992B44A6909F1, 3, -1, lambda u: 3 / (9 + u)),
    "bls12-381": (-0xD201000000010000, 4, -1, lambda u: 4 * (1 + u)),
    "bls12-377": (0x8508C00000000001, 1, -5, lambda u: 1 / u),
}
GROUPS = [(curve, group) for curve in _FACTS for group in ("g1", "g2")]


class Group:
    def __init__(self, curve, group):
        z, b, u_squared, twisted = _FACTS[curve]
        self.curve, self.degree = curve, int(group[1])
        self.names = {"curve": curve, "group": group}
        if curve == "bn254":
            self.p = 36 * z**4 + 36 * z**3 + 24 * z**2 + 6 * z + 1
            self.r = self.p - 6 * z**2
        else:
            self.r = z**4 - z**2 + 1
            self.p = (z - 1) ** 2 * self.r // 3 + z
        self.size = 32 if curve == "bn254" else 48
        self._u = pari(f"ffgen(Mod(1, {self.p}) * {'(u - 1)' if group == 'g1' else f'(u^2 - ({u_squared}))'})")
        self._curve = pari.ellinit([0, b * self._u if group == "g1" else twisted(self._u)])
        self.cofactor = int(self._curve.ellcard()) // self.r
        self._random = random.Random(1)
        self.base = self.times(self.cofactor, self.any_point())

    def _element(self, parts):
        return sum(part * self._u**index for index, part in enumerate(parts))

    def _to_pari(self, point):
        return [0] if point is None else [self._element(each) for each in point]

    def _parts(self, element):
        polynomial = pari("a -> a.pol")(element)
        return tuple(int(polynomial.polcoef(index)) for index in range(self.degree))

    def _from_pari(self, point):
        return None if len(point) == 1 else tuple(self._parts(each) for each in point)

    def point_at(self, x):
        """None if the curve has no such point."""
        ys = self._curve.ellordinate(self._element(x))
        return (x, self._parts(ys[0])) if len(ys) else None

    def any_point(self):
        """Of the whole curve, so almost never of the subgroup unless that is all."""
        while not (point := self.point_at(tuple(self._random.randrange(self.p) for _ in range(self.degree)))):
            pass
        return point

    def points_with_real_y_squared(self):
        """In G2: one whose y has no c1, and one whose y has no c0."""
        b, x = self._curve[4], pari("'x")
        for unit in (self._u**0, self._u):
            roots = ((y, (x**3 + b - y**2).polrootsmod()) for y in (each * unit for each in range(1, 99)))
            y, found = next(each for each in roots if len(each[1]))
            yield self._parts(found[0]), self._parts(y)

    def times(self, factor, point):
        return self._from_pari(self._curve.ellmul(self._to_pari(point), factor))

    def sum(self, scalars, points):
        total = [0]
        for scalar, point in zip(scalars, points, strict=True):
            total = self._curve.elladd(total, self._curve.ellmul(self._to_pari(point), scalar))
        return self._from_pari(total)

    def encodings(self):
        serialized = ["gnark", "arkworks"] + ["zcash"] * (self.curve != "bn254")
        return ["montgomery", "plain", "flagged", "eip", *serialized, *(f"{each}-uncompressed" for each in serialized)]

    def encode(self, point, encoding):
        zero, one = (0,) * self.degree, (1, 0)[: self.degree]
        x, y = point or (zero, zero)
        maker, _, uncompressed = encoding.partition("-")
        if maker in ("jacobian", "projective"):
            numbers = (*x, *y, *one) if point else (*zero, *one, *zero)
            return self._in_memory(numbers, maker == "jacobian")
        if maker in ("montgomery", "plain", "flagged"):
            return self._in_memory((*x, *y), maker != "plain") + bytes([point is None] + [0] * 7) * (maker == "flagged")
        if maker == "eip":
            numbers, size = ((*x[::-1], *y[::-1]), 32) if self.curve == "bn254" else ((*x, *y), 64)
            return b"".join(each.to_bytes(size, "big") for each in numbers)

        is_larger = y[::-1] > tuple(-each % self.p for each in y[::-1])
        coordinates = (x, y) if uncompressed else (x,)
        if maker == "arkworks" and self.curve != "bls12-381":
            data = bytearray(self._in_memory([part for each in coordinates for part in each], False))
            data[-1] |= 0x40 if point is None else 0x80 * is_larger
            return bytes(data)
        data = bytearray(b"".join(part.to_bytes(self.size, "big") for each in coordinates for part in each[::-1]))
        if self.curve != "bn254":
            data[0] |= 0x40 * (point is None) | (0 if uncompressed else 0x80 | 0x20 * is_larger)
        elif not uncompressed:
            data[0] |= 0x40 if point is None else 0x80 | 0x40 * is_larger
        return bytes(data)

    def _in_memory(self, numbers, is_montgomery):
        scaled = [(each << 8 * self.size) % self.p for each in numbers] if is_montgomery else numbers
        return b"".join(each.to_bytes(self.size, "little") for each in scaled)


group_named = cache(Group)
