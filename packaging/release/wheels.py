"""Wheels. Each puts its files inside the Python package, which is then laid out as any other install."""

import base64
import hashlib
import tomllib
from pathlib import Path

from builds import SOURCE, Build, File, Package, Tree, licences
from containers import write_zip


def tag_of(build: Build) -> str:
    if build.is_windows:
        return "py3-none-win_amd64"
    return f"py3-none-{'manylinux_2_28' if build.is_portable else 'linux'}_{build.processor}"


def lines(*texts: str) -> File:
    return File("".join(f"{text}\n" for text in texts).encode())


def contents_of(build: Build, package: Package) -> Tree:
    command = f"pip install kernlet-{{plugin}}=={build.version} --no-index --find-links ."
    # A wheel holds no links, so a linker script stands in for each.
    files = {
        f"kernlet/{path}": lines(f"INPUT({file.link})") if file.link else file
        for path, file in build.files_of(package.component, command).items()
    }
    python = SOURCE / "packaging/python"
    for path in sorted((python / "kernlet").rglob("*")):
        component = path.stem if path.name in ("ggml.py", "msm.py") else "core"
        if path.suffix in (".py", ".typed") and package.component == component:
            files[path.relative_to(python).as_posix()] = File(path.read_bytes())
    return files


def metadata_of(build: Build, package: Package) -> Tree:
    project = tomllib.loads((SOURCE / "pyproject.toml").read_text())["project"]
    needs = [f"{name}>={build.version},<{build.next_release}" for name in package.needs] or project.get(
        "dependencies", []
    )
    files = licences("licenses/")
    files["METADATA"] = lines(
        "Metadata-Version: 2.4",
        f"Name: {package.name}",
        f"Version: {build.version}",
        f"Summary: {package.summary}",
        f"License-Expression: {project['license']}",
        *(f"License-File: {name}" for name in licences("")),
        f"Requires-Python: {project['requires-python']}",
        *(f"Requires-Dist: {need}" for need in needs),
        "Description-Content-Type: text/markdown",
        "",
        (SOURCE / project["readme"]).read_text(encoding="utf-8").rstrip("\n"),
    )
    files["WHEEL"] = lines(
        "Wheel-Version: 1.0", "Generator: kernlet", "Root-Is-Purelib: false", f"Tag: {tag_of(build)}"
    )
    if package.component == "core":
        entries = []
        for group, points in {"console_scripts": project["scripts"], **project["entry-points"]}.items():
            entries += [f"[{group}]", *(f"{name} = {target}" for name, target in points.items())]
        files["entry_points.txt"] = lines(*entries)
    return files


def record_of(path: str, file: File) -> str:
    digest = base64.urlsafe_b64encode(hashlib.sha256(file.data).digest()).rstrip(b"=").decode()
    return f"{path},sha256={digest},{len(file.data)}"


def write_wheels(build: Build, out: Path) -> None:
    for package in build.packages():
        stem = f"{package.name.replace('-', '_')}-{build.version}"
        files = contents_of(build, package)
        files |= {f"{stem}.dist-info/{path}": file for path, file in metadata_of(build, package).items()}
        record = f"{stem}.dist-info/RECORD"
        files[record] = lines(*(record_of(path, file) for path, file in files.items()), f"{record},,")
        write_zip(out / f"{stem}-{tag_of(build)}.whl", files)
