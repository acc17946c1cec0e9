"""NuGet packages. Each holds its files for every platform that was built."""

from pathlib import Path, PurePosixPath
from xml.sax.saxutils import escape

from builds import Build, File, Package, Tree, licences
from containers import write_zip

SCHEMAS = "http://schemas.openxmlformats.org/package/2006"

# A plugin must be in kernlet/ beside the core, but .NET flattens native files when it builds for one runtime.
COPY_PLUGIN = """  <ItemGroup Condition="'$(RuntimeIdentifier)' == '' Or '$(RuntimeIdentifier)' == '{runtime}'">
    <None Include="$(MSBuildThisFileDirectory)../{path}" CopyToOutputDirectory="PreserveNewest" Visible="false">
      <Link>kernlet/{name}</Link>
      <Link Condition="'$(RuntimeIdentifier)' == ''">runtimes/{runtime}/native/kernlet/{name}</Link>
    </None>
  </ItemGroup>
"""


def runtime_of(build: Build) -> str:
    return f"{'win' if build.is_windows else 'linux'}-{'x64' if build.processor == 'x86_64' else 'arm64'}"


def needing_the_unversioned_core(name: str, library: File) -> File:
    """The package has the core only as libkernlet.so: it holds no links, and a copy would load as a second core.

    The name that the library needs is shortened where it stands in its table of strings.
    """
    versioned = b"\0libkernlet.so.0\0"
    if library.data.count(versioned) != 1:
        raise ValueError(f"{name} does not name libkernlet.so.0 exactly once")
    return File(library.data.replace(versioned, b"\0libkernlet.so".ljust(len(versioned), b"\0")))


def contents_of(builds: list[Build], package: Package) -> Tree:
    files: Tree = {}
    copies = ""
    for build in builds:
        runtime = runtime_of(build)
        for installed, file in build.files_of(package.component, "").items():
            name = PurePosixPath(installed).name.removesuffix(".0")  # DllImport adds no version.
            if installed.startswith("share/doc/"):
                files[name] = file
            if file.link or not name.endswith((".so", ".dll")):
                continue
            is_plugin = PurePosixPath(installed).parent.name == "kernlet"
            path = f"plugins/{runtime}/{name}" if is_plugin else f"runtimes/{runtime}/native/{name}"
            links_core = name in ("libkernlet_files.so", "libggml-kernlet.so")
            files[path] = needing_the_unversioned_core(name, file) if links_core else file
            copies += COPY_PLUGIN.format(runtime=runtime, path=path, name=name) if is_plugin else ""
    if copies:
        files[f"buildTransitive/{package.name}.targets"] = File(f"<Project>\n{copies}</Project>\n".encode())
    return files


def write_nuget_packages(builds: list[Build], out: Path) -> None:
    version, next_release = builds[0].version, builds[0].next_release
    for package in builds[0].packages():
        needs = "".join(f'<dependency id="{name}" version="[{version},{next_release})" />' for name in package.needs)
        files = contents_of(builds, package) | licences("")
        manifest = f"{package.name}.nuspec"
        files[manifest] = File(
            f'<package xmlns="http://schemas.microsoft.com/packaging/2013/05/nuspec.xsd"><metadata><id>{package.name}</id>'
            f"<version>{version}</version><authors>The kernlet project</authors>"
            f'<license type="expression">Apache-2.0</license><description>{escape(package.summary)}</description>'
            f"<dependencies>{needs}</dependencies></metadata></package>".encode()
        )
        types = "".join(f'<Override PartName="/{path}" ContentType="application/octet" />' for path in files)
        files["_rels/.rels"] = File(
            f'<Relationships xmlns="{SCHEMAS}/relationships"><Relationship Id="manifest" Target="/{manifest}" '
            'Type="http://schemas.microsoft.com/packaging/2010/07/manifest" /></Relationships>'.encode()
        )
        files["[Content_Types].xml"] = File(
            f'<Types xmlns="{SCHEMAS}/content-types"><Default Extension="rels" '
            f'ContentType="application/vnd.openxmlformats-package.relationships+xml" />{types}</Types>'.encode()
        )
        write_zip(out / f"{package.name}.{version}.nupkg", files)
