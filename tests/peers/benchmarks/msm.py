"""Times what `kernlet bench msm` does not, on a GPU, for docs/reference/benchmarks.md. Each result is checked first.

Point i is k[i] times the generator, so a sum is one multiple of the generator, which Python's integers give.
"""

import argparse
import statistics
import time

import torch

import kernlet
from kernlet import msm

ORDERS = {
    "bls12-377": 0x12AB655E9A2CA55660B44D1E5C37B00159AA76FED00000010A11800000000001,
    "bls12-381": 0x73EDA753299D7D483339D80809A1D80553BDA402FFFE5BFEFFFFFFFF00000001,
    "bn254": 0x30644E72E131A029B85045B68181585D2833E84879B9709143E1F593F0000001,
}


class Problem:
    def __init__(self, curve, group, rows, terms):
        self.curve, self.group = curve, group
        self.factors = torch.randint(1 << 30, (terms,), device="cuda")
        limbs = torch.nn.functional.pad(self.factors[:, None], (0, 3))
        self.points = msm.generate(limbs, curve, group=group)
        self.scalars = torch.randint(256, (rows, terms, 32), device="cuda", dtype=torch.uint8)
        top = torch.randint(ORDERS[curve] >> 232, (rows, terms), device="cuda")
        for byte in range(3):
            self.scalars[..., 29 + byte] = top >> 8 * byte & 255

    def expected(self, scalars):
        columns = [(scalars[..., byte].cuda() * self.factors).sum(1).tolist() for byte in range(32)]
        totals = [sum(each << 8 * byte for byte, each in enumerate(row)) for row in zip(*columns, strict=True)]
        return torch.from_numpy(
            msm.generate([each % ORDERS[self.curve] for each in totals], self.curve, group=self.group)
        )

    def milliseconds(self, scalars=None, points=None, runs=5):
        scalars = self.scalars if scalars is None else scalars
        points = self.points if points is None else points

        def run():
            start = time.perf_counter()
            sums = msm.msm(scalars, points, self.curve, group=self.group)
            return (time.perf_counter() - start) * 1e3, sums

        assert torch.equal(run()[1].cpu(), self.expected(scalars))
        torch.cuda.synchronize()
        return statistics.median(run()[0] for _ in range(runs))


def prepared():
    for terms, budget in ((1 << 16, 1 << 30), (1 << 20, 2 << 30), (1 << 24, 10 << 30), (1 << 24, 20 << 30)):
        problem = Problem("bls12-377", "g1", 1, terms)
        start = time.perf_counter()
        points = msm.prepare(problem.points, "bls12-377", budget=budget)
        seconds = time.perf_counter() - start
        milliseconds = problem.milliseconds(points=points)
        print(f"prepared {terms}: {points.table.numel() >> 20} MiB in {seconds:.2f} s, {milliseconds:.2f}")


def from_the_host():
    for rows, terms, limit in (
        (128, 1 << 16, "64MiB"),
        (1, 1 << 24, "256MiB"),
        (1, 1 << 24, None),
        (1, 1 << 20, "1MiB"),
    ):
        problem = Problem("bls12-377", "g1", rows, terms)
        kernlet.configure(device="cuda", memory_limit=limit)
        milliseconds = problem.milliseconds(problem.scalars.cpu(), problem.points.cpu(), 3)
        print(f"host {rows} x {terms} under {limit}: {milliseconds:.1f}")
        kernlet.configure()


def skewed():
    for curve, terms in (("bls12-377", 1 << 16), ("bls12-377", 1 << 22), ("bn254", 1 << 20), ("bn254", 1 << 24)):
        problem = Problem(curve, "g1", 1, terms)
        uniform, places = problem.scalars, torch.arange(terms, device="cuda")
        unreduced = torch.randint_like(uniform, 256)
        kinds = {f"{count} values": unreduced[:, places % count] for count in (1, 3, 64, 5000)}
        kinds |= {
            "unreduced": unreduced,
            "all ones": torch.full_like(uniform, 255),
            "0x55": torch.full_like(uniform, 0x55),
        }
        kinds |= {
            "even bytes": uniform & 0xEE,
            "half equal": torch.where(places[:, None] % 2 == 0, uniform, uniform[:, :1]),
        }
        base = problem.milliseconds()
        print(curve, terms, *(f"{name}: {problem.milliseconds(each) / base:.2f}," for name, each in kinds.items()))


PARTS = {"prepared": prepared, "host": from_the_host, "skewed": skewed}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(PARTS)} (default: all)")
    for name in parser.parse_args().parts or PARTS:
        PARTS[name]()
