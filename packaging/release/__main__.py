"""Packs finished builds as archives, debs, wheels and NuGet packages, with their checksums and a table of sizes."""

import argparse
import hashlib
from pathlib import Path

from archives import write_archives
from builds import Build
from debs import write_debs
from nuget import write_nuget_packages
from wheels import write_wheels

parser = argparse.ArgumentParser(prog="release", description=__doc__)
parser.add_argument("out", type=Path, help="a folder that does not exist yet")
parser.add_argument("builds", type=Path, nargs="+", help="build folders, one for each platform, with the same plugins")
arguments = parser.parse_args()

try:
    builds = [Build.read(folder) for folder in arguments.builds]
    if len({(build.system, build.processor) for build in builds}) < len(builds):
        parser.error("two of the builds are for one platform")
    if len({(build.version, build.plugins) for build in builds}) > 1:
        parser.error("the builds differ in their version or their plugins")
    arguments.out.mkdir(parents=True)
except OSError as error:
    parser.error(str(error))

for build in builds:
    write_archives(build, arguments.out)
    write_wheels(build, arguments.out)
    if not build.is_windows:
        write_debs(build, arguments.out)
write_nuget_packages(builds, arguments.out)

packages = sorted(arguments.out.iterdir())
sums = "".join(f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.name}\n" for path in packages)
(arguments.out / "SHA256SUMS").write_text(sums)
sizes = "| file | kB |\n|---|---|\n" + "".join(
    f"| {path.name} | {path.stat().st_size / 1000:.0f} |\n" for path in packages
)
(arguments.out / "SIZES.md").write_text(sizes)
print(sizes, end="")
