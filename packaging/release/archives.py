"""Archives have no top folder, so that they unpack over each other."""

from pathlib import Path

from builds import Build, Package, Tree, licences
from containers import tar_of, write_zip


def write_archives(build: Build, out: Path) -> None:
    ending = f"-{build.version}-{build.system}-{build.processor}.{'zip' if build.is_windows else 'tar.gz'}"

    def write(name: str, files: Tree) -> None:
        if build.is_windows:
            write_zip(out / (name + ending), files)
        else:
            (out / (name + ending)).write_bytes(tar_of(files))

    packages = {package.name: package for package in build.packages()}

    def own_files(package: Package) -> Tree:
        files = build.files_of(package.component, f"tar -xf kernlet-{{plugin}}{ending} -C {{prefix}}")
        return files | (licences(f"share/doc/{package.name}/") if package.needs and package.component else {})

    def with_needs(package: Package) -> Tree:
        needed = {path: file for name in package.needs for path, file in with_needs(packages[name]).items()}
        return needed | own_files(package)

    for package in packages.values():
        if package.component or package.has_archive:
            write(package.name, own_files(package) if package.component else with_needs(package))
    # Only the authors of add-ons need the SDK, so no other package holds it.
    write("kernlet-sdk", build.files_of("sdk", "") | licences("share/doc/kernlet-sdk/"))
