"""Debian packages, which install under /usr. dpkg-deb builds them."""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from builds import MOMENT, Build, File, Package, Tree, licences

ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


def control_of(build: Build, package: Package, files: Tree) -> Tree:
    needs = [f"{name} (>= {build.version}), {name} (<< {build.next_release})" for name in package.needs]
    runtime = ["libc6 (>= 2.28)"] if build.is_portable else ["libc6", "libstdc++6"]
    fields = {
        "Package": package.name,
        "Version": build.version,
        "Architecture": ARCHITECTURES[build.processor],
        "Maintainer": "The kernlet project",
        "Installed-Size": sum(len(file.data) // 1024 + 1 for file in files.values()),
        "Depends": ", ".join(needs + (runtime if package.component else [])),
        "Section": "libs",
        "Priority": "optional",
        "Description": package.summary,
    }
    sums = (f"{hashlib.md5(file.data).hexdigest()}  {path}\n" for path, file in files.items() if not file.link)
    control = {
        "control": File("".join(f"{key}: {value}\n" for key, value in fields.items()).encode()),
        "md5sums": File("".join(sums).encode()),
    }
    return control | ({"triggers": File(b"activate-noawait ldconfig\n")} if package.component == "core" else {})


def stage(files: Tree, root: Path) -> None:
    """Writes the files with rights and times that depend on neither the umask nor the clock."""
    for name, file in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if file.link:
            path.symlink_to(file.link)
        else:
            path.write_bytes(file.data)
            path.chmod(file.mode)
    for path in (root, *root.rglob("*")):
        if path.is_dir():
            path.chmod(0o755)
        os.utime(path, (MOMENT, MOMENT), follow_symlinks=False)


def write_debs(build: Build, out: Path) -> None:
    if shutil.which("dpkg-deb") is None:
        print("kernlet: no debs are written, since dpkg-deb was not found. Install dpkg to get them.", file=sys.stderr)
        return
    ending = f"_{build.version}_{ARCHITECTURES[build.processor]}.deb"
    for package in build.packages():
        own = build.files_of(package.component, f"sudo apt install ./kernlet-{{plugin}}{ending}")
        files = {f"usr/{path}": file for path, file in own.items() if not path.startswith("share/doc/")}
        notices = b"\n".join(file.data for file in reversed(licences("").values()))
        files[f"usr/share/doc/{package.name}/copyright"] = File(notices)
        files |= {f"DEBIAN/{name}": file for name, file in control_of(build, package, files).items()}
        with tempfile.TemporaryDirectory() as root:
            stage(files, Path(root))
            subprocess.run(
                ["dpkg-deb", "--root-owner-group", "-Zxz", "--build", root, out / (package.name + ending)],
                check=True,
                stdout=subprocess.DEVNULL,
                env=os.environ | {"SOURCE_DATE_EPOCH": str(MOMENT)},
            )
