"""Fits a recipe's costs.def to the timings of `kernlet tune --every-kernel --json`. It needs SciPy, and no GPU.

The estimates come from the plugin itself, on the fake driver, which plays the GPU that was timed. So the build must
have its tests, and be of the costs as they are now.
"""

import argparse
import json
import math
import os
import re
import tempfile
from ctypes import CDLL, byref, c_char_p, c_int64, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from kernlet import _c as c

Floats = NDArray[np.float64]
COST = re.compile(r"^KL_COST\((\w+), ([^)]+)\)", re.MULTILINE)
HOPPER_COSTS = Path(__file__).parents[3] / "plugin-sm90/costs.def"
DTYPES = {"f32": c.DTYPES["float32"], "f16": c.DTYPES["float16"], "bf16": c.DTYPES["bfloat16"]}


class PlanOptions(c.Sized):
    _fields_ = (("kernel", c_char_p), ("tile", c_char_p), ("split_k", c_int64))


def tensor(dtype: int, shape: list[int]) -> c.Tensor:
    return c.Tensor(None, c.CUDA, 0, dtype, len(shape), 0, tuple(shape))


def fnv1a(text: str) -> int:
    value = 0xCBF29CE484222325
    for byte in text.encode():
        value = (value ^ byte) * 0x100000001B3 % (1 << 64)
    return value


class Model:
    """The plugin's estimates for every choice that was timed."""

    def __init__(self, build: Path, timings: dict[str, Any], tuning: Path) -> None:
        gpu = timings["gpu"]
        os.environ["FAKE_CUDA"] = (
            "gpus={compute_capability};sms={multiprocessors};mhz={clock_mhz};gbps={memory_gb_per_s};l2={l2_bytes}"
        ).format(**gpu)
        CDLL(str(build / "tests/fake_driver/libcuda.so.1"))
        self.core = CDLL(str(build / "lib/libkernlet.so"))
        self.core.kl_last_error.restype = c_char_p
        self.tuning = tuning
        self.folders = os.pathsep.join(str(build / "lib" / each) for each in ("kernlet", "twins"))
        self.plugin = timings["backend"]
        context = self.open("none")
        own = c.read_json(self.core.kl_describe, context, b"context")
        self.call("kl_context_destroy", context)
        self.key = f"for {own['name']} with {gpu['multiprocessors']} multiprocessors and build {own['build']} of "
        self.products = [(self.operands_of(trial), trial["choices"]) for trial in timings["trials"]]

    def call(self, function: str, *arguments: Any) -> None:
        if getattr(self.core, function)(*arguments):
            raise SystemExit(self.core.kl_last_error().decode())

    def open(self, tuning: str) -> c_void_p:
        texts = {"device": "cuda", "plugin": self.plugin, "plugin_path": self.folders, "tuning": tuning}
        options = c.ContextOptions(**{name: text.encode() for name, text in texts.items()})
        context = c_void_p()
        self.call("kl_context_create", byref(options), byref(context))
        return context

    def operands_of(self, trial: dict[str, Any]) -> list[Any]:
        *experts, rows, columns = trial["shape"]
        w = c.Quantized(**{name: trial[name] for name in ("flags", "block_size", "block_rows", "scale_dtype")})
        w.view = tensor(DTYPES[trial["x"]], trial["shape"])
        if trial["format"] != "dense":
            self.call("kl_quantized_init", byref(w), trial["format"].encode())
        options = c.MatmulOptions(x_format=trial["x_format"])
        if experts:
            options.expert_rows = tensor(c.DTYPES["int32"], experts)
        x, y = tensor(DTYPES[trial["x"]], [trial["m"], columns]), tensor(DTYPES[trial["y"]], [trial["m"], rows])
        return [byref(each) for each in (x, w, y, options)]

    def estimates(self, factors: dict[str, float]) -> Floats:
        """With the costs multiplied by these factors, which reach the plugin in a tuning file."""
        lines = [self.key + self.plugin, *(f"cost {name} {round(1e6 * factor)}" for name, factor in factors.items())]
        body = "\n".join(lines)
        self.tuning.write_text(f"kernlet tuning 1\n{body}\nchecksum {fnv1a(body):016x}\n")
        context, plan, found = self.open(str(self.tuning)), c_void_p(), []
        for operands, choices in self.products:
            for choice in choices:
                forced = PlanOptions(kernel=choice["kernel"].encode(), split_k=choice["split_k"])
                self.call("kl_matmul_plan", context, *operands, byref(forced), byref(plan))
                found.append(sum(step["estimate"] for step in c.read_json(self.core.kl_plan_describe, plan)["steps"]))
                self.call("kl_plan_destroy", plan)
        self.call("kl_context_destroy", context)
        return np.array(found)


@dataclass
class Times:
    microseconds: Floats
    trials: NDArray[np.int64]  # The trial of each.

    def regret(self, estimates: Floats) -> str:
        """How much slower the choice of least estimate is than the fastest."""
        masks = [self.trials == trial for trial in np.unique(self.trials)]
        losses = [self.microseconds[m][estimates[m].argmin()] / self.microseconds[m].min() - 1 for m in masks]
        return f"{100 * np.mean(losses):.1f}% in the mean, and {100 * max(losses):.1f}% at worst"

    def errors(self, estimates: Floats, unit: float) -> Floats:
        """An error that all of a trial's choices share changes no ranking, so it counts less."""
        errors = np.log(estimates / (unit * self.microseconds))
        shared = np.bincount(self.trials, errors) / np.bincount(self.trials)
        return np.asarray(errors - 0.7 * shared[self.trials])


def fit(model: Model, times: Times, names: list[str]) -> dict[str, float]:
    """Returns a factor for each cost that the timings say something about."""
    before = model.estimates({})
    unit = float(np.median(before / times.microseconds))
    names = [name for name in names if not np.array_equal(model.estimates({name: 1.1}), before)]

    # The logarithms of the factors are 1 below these, since the solver's steps are relative. Each is drawn towards 0.
    def residuals(point: Floats) -> Floats:
        estimates = model.estimates(dict(zip(names, np.exp(point - 1), strict=True)))
        return np.concatenate([times.errors(estimates, unit), 0.1 * (point - 1)])

    solved = least_squares(residuals, np.ones(len(names)), loss="soft_l1", f_scale=0.05, diff_step=0.01, max_nfev=20)
    return {name: math.exp(value - 1) for name, value in zip(names, solved.x, strict=True)}


def rewrite(path: Path, values: dict[str, float]) -> None:
    """A cost that the file lacks is added at its end."""
    text = path.read_text()
    missing = [name for name in values if name not in dict(COST.findall(text))]
    text += "".join(f"KL_COST({name}, 0)\n" for name in missing)
    path.write_text(COST.sub(lambda m: f"KL_COST({m[1]}, {values[m[1]]:.4g})" if m[1] in values else m[0], text))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="such as build/twins")
    parser.add_argument("costs", type=Path, help="the file to rewrite, such as plugin-sm80/costs.def")
    parser.add_argument("timings", type=Path, nargs="+", help="all of one GPU and plugin")
    arguments = parser.parse_args()
    runs = [json.loads(path.read_bytes()) for path in arguments.timings]
    if any((run["gpu"], run["backend"]) != (runs[0]["gpu"], runs[0]["backend"]) for run in runs):
        raise SystemExit("the timings are of several GPUs or plugins")
    trials = [trial for run in runs for trial in run["trials"]]
    for trial in trials:  # The general kernel is the last resort, whatever its estimate.
        trial["choices"] = [choice for choice in trial["choices"] if "matmul_general" not in choice["kernel"]]
    trials = [trial for trial in trials if trial["choices"]]
    times = Times(
        np.array([choice["us"] for trial in trials for choice in trial["choices"]]),
        np.repeat(np.arange(len(trials)), [len(trial["choices"]) for trial in trials]),
    )
    costs = {name: float(value) for name, value in COST.findall(HOPPER_COSTS.read_text() + arguments.costs.read_text())}

    with tempfile.TemporaryDirectory() as folder:
        model = Model(arguments.build.resolve(), runs[0] | {"trials": trials}, Path(folder, "costs.tuning"))
        factors = fit(model, times, list(costs))
        print("Before, the choice loses", times.regret(model.estimates({})))
        print("After, the choice loses", times.regret(model.estimates(factors)))
    rewrite(arguments.costs, {name: costs[name] * each for name, each in factors.items() if abs(each - 1) > 0.01})


if __name__ == "__main__":
    main()
