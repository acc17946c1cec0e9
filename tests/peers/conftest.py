"""Checks the command against the programs that people use its files with. See docs/contributing/developing.md."""

import json
import os
import subprocess
from pathlib import Path

import pytest

COMMAND = os.environ.get("KERNLET_COMMAND", str(Path(__file__).parents[2] / "build/release/bin/kernlet"))


@pytest.fixture(scope="session")
def kernlet():
    """Runs a subcommand, which must succeed, and gives its JSON."""

    def run(*arguments):
        done = subprocess.run([COMMAND, *map(str, arguments), "--json"], capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run


@pytest.fixture(scope="session")
def download():
    """Gives the folder of a model on the Hugging Face Hub."""
    from huggingface_hub import snapshot_download

    return lambda name: Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"]))


@pytest.fixture(scope="session")
def smollm(download):
    return download("HuggingFaceTB/SmolLM2-135M-Instruct")
