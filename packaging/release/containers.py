"""Writes a tree of files as a tar or a zip."""

import gzip
import io
import stat
import tarfile
import time
import zipfile
from pathlib import Path

from builds import MOMENT, Tree


def tar_of(files: Tree) -> bytes:
    """Compressed. It lists no folders, so unpacking it leaves the rights of those that exist alone."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT) as tar:
        for path, file in files.items():
            entry = tarfile.TarInfo(path)
            entry.size, entry.mode, entry.mtime, entry.linkname = len(file.data), file.mode, MOMENT, file.link
            entry.type = tarfile.SYMTYPE if file.link else tarfile.REGTYPE
            tar.addfile(entry, io.BytesIO(file.data))
    return gzip.compress(buffer.getvalue(), mtime=MOMENT)


def write_zip(path: Path, files: Tree) -> None:
    with zipfile.ZipFile(path, "x") as archive:
        for name, file in files.items():
            entry = zipfile.ZipInfo(name, max(time.gmtime(MOMENT)[:6], (1980, 1, 1, 0, 0, 0)))
            entry.external_attr = (stat.S_IFREG | file.mode) << 16
            archive.writestr(entry, file.data, zipfile.ZIP_DEFLATED, 9)
