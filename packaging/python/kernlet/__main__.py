"""Starts the kernlet command."""

import os
import signal
import subprocess
import sys

from kernlet import install_prefix


def main() -> None:
    """Runs the kernlet command with this process's arguments, and exits with its status."""
    program = os.path.join(install_prefix(), "bin", "kernlet")
    os.environ.setdefault("KERNLET_PYTHON", sys.executable)  # Calibration comes back to this installation.
    if sys.platform == "win32":
        sys.exit(subprocess.call([program + ".exe", *sys.argv[1:]]))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the command would inherit that.
    os.execv(program, [program, *sys.argv[1:]])


if __name__ == "__main__":
    main()
