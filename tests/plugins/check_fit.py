"""Usage: check_fit.py BUILD. Timings that follow other costs must lead the fit to those costs."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[2]
sys.path[:0] = [str(ROOT / "packaging/python"), str(ROOT / "plugins/families/matmul")]

import fit_costs as script  # noqa: E402

build = Path(sys.argv[1])
wanted = {"warp_decoding_factor": 2.0, "helper_start": 0.4}

with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    fake = {"LD_LIBRARY_PATH": str(build / "tests/fake_driver"), "FAKE_CUDA": "gpus=8.6;sms=82;gbps=936"}
    options = "--format q4_k --dtype f16 --shape 1024x2048,4096x1024 --tokens 32,128,512,2048 --seconds 1000"
    command = [build / "bin/kernlet", "tune", *options.split(), "--every-kernel", "--json", "--output", folder]
    timings = json.loads(subprocess.run(command, env=os.environ | fake, check=True, stdout=subprocess.PIPE).stdout)

    model = script.Model(build, timings, folder / "costs.tuning")
    choices = [choice for trial in timings["trials"] for choice in trial["choices"]]
    assert list(model.estimates({})) == [choice["estimate"] for choice in choices], "it plays another GPU"
    for choice, cycles in zip(choices, model.estimates(wanted), strict=True):
        choice["us"] = cycles / 1700
    (folder / "timings.json").write_text(json.dumps(timings))

    costs = Path(shutil.copy(ROOT / "plugin-sm80/costs.def", folder))
    before = dict(script.COST.findall(script.HOPPER_COSTS.read_text() + costs.read_text()))
    sys.argv[1:] = [str(build), str(costs), str(folder / "timings.json")]
    script.main()
    factors = {name: float(value) / float(before[name]) for name, value in script.COST.findall(costs.read_text())}

    times = script.Times(model.estimates(wanted), np.repeat(0, len(choices)))
    spread = [np.std(times.errors(model.estimates(each), 1)) for each in ({}, factors)]
    print(factors, spread)
    assert spread[1] < 0.02 < 0.1 < spread[0]
    assert factors["warp_decoding_factor"] > 1.2
    assert "persistent_start" not in factors  # No kernel of this recipe has it.
