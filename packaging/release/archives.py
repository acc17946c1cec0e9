"""Archives have no top folder, so that they unpack over each other."""

from pathlib import Path

from builds import Build, Tree, licences
from containers import tar_of, write_zip


def write_archives(build: Build, out: Path) -> None:
    ending = f"-{build.version}-{build.system}-{build.processor}.{'zip' if build.is_windows else 'tar.gz'}"

    def write(name: str, files: Tree) -> None:
        if build.is_windows:
            write_zip(out / (name + ending), files)
        else:
            (out / (name + ending)).write_bytes(tar_of(files))

    everything: Tree = {}
    for package in build.packages():
        if package.component:
            files = build.files_of(package.component, f"tar -xf kernlet-{{plugin}}{ending} -C {{prefix}}")
            files |= licences(f"share/doc/{package.name}/") if package.needs else {}
            write(package.name, files)
            everything |= files
    write("kernlet", everything)
    # Only the authors of add-ons need the SDK, so no other package holds it.
    write("kernlet-sdk", build.files_of("sdk", "") | licences("share/doc/kernlet-sdk/"))
