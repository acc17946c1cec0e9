"""Debian packages, which install under /usr."""

import hashlib
from pathlib import Path

from builds import MOMENT, Build, File, Package, Tree, licences
from containers import tar_of

ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


def control_of(build: Build, package: Package, files: Tree) -> Tree:
    # A plugin runs in every later core.
    needs = [f"{name} (>= {build.version})" for name in package.needs]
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


def write_debs(build: Build, out: Path) -> None:
    ending = f"_{build.version}_{ARCHITECTURES[build.processor]}.deb"
    for package in build.packages():
        own = build.files_of(package.component, f"sudo apt install ./kernlet-{{plugin}}{ending}")
        files = {f"usr/{path}": file for path, file in own.items() if not path.startswith("share/doc/")}
        notices = b"\n".join(file.data for file in reversed(licences("").values()))
        files[f"usr/share/doc/{package.name}/copyright"] = File(notices)
        members = {
            "debian-binary": b"2.0\n",
            "control.tar.gz": tar_of(control_of(build, package, files)),
            "data.tar.gz": tar_of(files, with_folders=True),
        }
        with (out / (package.name + ending)).open("xb") as deb:
            deb.write(b"!<arch>\n")
            for name, data in members.items():
                deb.write(f"{name:16}{MOMENT:<12}{0:<6}{0:<6}{100644:<8}{len(data):<10}`\n".encode())
                deb.write(data + b"\n" * (len(data) % 2))
