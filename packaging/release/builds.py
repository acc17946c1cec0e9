"""A finished build, and the files of its components."""

import os
import subprocess
import tempfile
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path

SOURCE = Path(__file__).parents[2]
# Every file gets this time, so that the same build gives the same packages.
MOMENT = int(os.environ.get("SOURCE_DATE_EPOCH") or time.time())
ALIASES = {"sm86": "sm80"}


@dataclass(frozen=True)
class File:
    data: bytes = b""
    is_program: bool = False
    link: str = ""

    @property
    def mode(self) -> int:
        return 0o755 if self.is_program else 0o644


Tree = dict[str, File]


@dataclass(frozen=True)
class Package:
    name: str
    summary: str
    component: str = ""  # Without one it only depends on others.
    needs: tuple[str, ...] = ()
    has_archive: bool = False  # Without a component, its archive holds all that it needs.


@dataclass(frozen=True)
class Build:
    folder: Path
    version: str
    summary: str
    system: str
    processor: str
    is_portable: bool
    plugins: tuple[str, ...]

    @property
    def next_release(self) -> str:
        """The first version whose core refuses these plugins."""
        major, minor, _ = self.version.split(".")
        return f"{major}.{int(minor) + 1}"

    @staticmethod
    def read(folder: Path) -> "Build":
        facts = dict(line.split("=", 1) for line in (folder / "release.txt").read_text().splitlines())
        plugins = tuple(filter(None, facts["plugins"].split(";")))
        return Build(
            folder,
            facts["version"],
            facts["summary"],
            facts["system"],
            facts["processor"],
            facts["portable"] == "1",
            plugins,
        )

    @property
    def is_windows(self) -> bool:
        return self.system == "windows"

    def packages(self) -> list[Package]:
        core = Package("kernlet-core", self.summary, "core")
        plugins = [Package(f"kernlet-{name}", f"kernlet's {name} plugin", name, (core.name,)) for name in self.plugins]
        everything = tuple(package.name for package in (core, *plugins))
        whole = Package("kernlet", "kernlet with every plugin", needs=everything, has_archive=True)
        return [core, *plugins, whole, *self.llama_cpp_packages(), *self.msm_packages(), *self.aliases()]

    def llama_cpp_packages(self) -> list[Package]:
        packages = [
            Package("kernlet-llm", "kernlet's add-on for transformers", "llm", ("kernlet-core",)),
            Package("kernlet-ggml", "kernlet as a backend of llama.cpp", "ggml", ("kernlet-llm",)),
        ]
        for name in self.plugins:
            needs = ("kernlet-llm", f"kernlet-{name}")
            plugin = Package(f"kernlet-llm-{name}", f"The {name} plugin of kernlet-llm", f"llm-{name}", needs)
            summary = f"All that llama.cpp needs to run on kernlet's {name} plugin"
            bundle = Package(f"kernlet-ggml-{name}", summary, needs=("kernlet-ggml", plugin.name), has_archive=True)
            packages += [plugin, bundle]
        return packages

    def msm_packages(self) -> list[Package]:
        host = Package("kernlet-msm", "kernlet's add-on for multi-scalar multiplication", "msm", ("kernlet-core",))
        return [host] + [
            Package(
                f"{host.name}-{name}",
                f"The {name} plugin of {host.name}",
                f"msm-{name}",
                (host.name, f"kernlet-{name}"),
            )
            for name in self.plugins
        ]

    def aliases(self) -> list[Package]:
        return [
            Package(stem + alias, f"Another name for {stem}{name}", needs=(stem + name,))
            for alias, name in ALIASES.items()
            if name in self.plugins
            for stem in ("kernlet-", "kernlet-llm-", "kernlet-ggml-", "kernlet-msm-")
        ]

    def files_of(self, component: str, install_command: str) -> Tree:
        """`install_command` is what `kernlet doctor` will print, with {plugin} and {prefix} filled in."""
        files = dict(installed(self.folder, component)) if component else {}
        for path in files:
            if path.endswith("/kernlet-install.txt"):
                files[path] = File(f"{install_command}\n".encode())
        return files


@cache
def installed(build: Path, component: str) -> Tree:
    with tempfile.TemporaryDirectory() as prefix:
        command = ["cmake", "--install", str(build), "--component", component, "--prefix", prefix]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return {
            path.relative_to(prefix).as_posix(): File(link=os.readlink(path))
            if path.is_symlink()
            else File(path.read_bytes(), path.parent.name == "bin")
            for path in sorted(Path(prefix).rglob("*"))
            if not path.is_dir()
        }


def licences(folder: str) -> Tree:
    return {folder + path.name: File(path.read_bytes()) for path in (SOURCE / "LICENSE", SOURCE / "packaging/NOTICE")}
