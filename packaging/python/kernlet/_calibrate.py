"""The command's way into calibration. core/cli/calibration.hpp is the other side."""

import json
import os
import sys
import warnings
from importlib import import_module
from pathlib import Path
from typing import Any

from kernlet._errors import KernletError

_STOPPED = "calibration was stopped, perhaps for lack of memory; run the same command again to resume"


def main(name: str) -> None:
    folder = Path(name)

    def answer(contents: dict[str, Any]) -> None:
        (folder / "answer.json").write_text(json.dumps(contents, allow_nan=False))

    def fail(message: str) -> None:
        answer({"error": message.encode(errors="backslashreplace").decode()})

    fail(_STOPPED)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # The command's own output may be JSON.
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        answer(import_module("kernlet.calibration._command").serve(folder))
    except ModuleNotFoundError as error:
        fail(f"--calibration needs the package {error.name}, which {sys.executable} lacks; --imatrix needs none")
    except (KernletError, OSError) as error:
        fail(str(error))
    except KeyboardInterrupt:
        return
    except Exception as error:
        fail(f"calibration failed: {type(error).__name__}: {error}")
