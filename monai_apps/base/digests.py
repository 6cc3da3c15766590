"""Short names for values and for the contents of files. They are stored, so none of them may ever change."""

import hashlib
import json
import os
from pathlib import Path
from typing import NamedTuple

DIGEST_LENGTH = 16
WHOLE_BYTES = 4 * 2**20
"""A file up to this size is read whole. Of a larger one, the samples come to a megabyte."""
SAMPLES = 64
SAMPLE_BYTES = 2**14


def digest(*values: object) -> str:
    """Return a short digest of the values as JSON. The order of a mapping's keys does not count."""
    text = json.dumps(values, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:DIGEST_LENGTH]


def file_digest(path: Path) -> str:
    """Return the SHA-256 of a whole file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sampled_digest(path: Path) -> str:
    """Return a short digest of all of a small file, or of a large file's size and samples from its start to its end."""
    size = path.stat().st_size
    if size <= WHOLE_BYTES:
        return file_digest(path)[:DIGEST_LENGTH]
    hashed = hashlib.sha256(str(size).encode())
    with path.open("rb", buffering=0) as file:
        for number in range(SAMPLES):
            file.seek((size - SAMPLE_BYTES) * number // (SAMPLES - 1))
            hashed.update(file.read(SAMPLE_BYTES))
    return hashed.hexdigest()[:DIGEST_LENGTH]


class FileVersion(NamedTuple):
    inode: int
    size: int
    modified_ns: int
    changed_ns: int


def file_version(path: Path | str) -> FileVersion | None:
    """Return what changes whenever a file is written to or replaced, even by one of the same size and date.

    It is for a process's own caches, and is never stored. A missing file has none.
    """
    try:
        status = os.stat(path)  # noqa: PTH116 (it is called for every file of a watched folder)
    except OSError:
        return None
    return FileVersion(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def file_stamp(path: Path) -> tuple[str, int, int] | None:
    """Return a file's path, size and time of change, which tell its versions apart unread. A missing file has none."""
    try:
        status = path.stat()
    except OSError:
        return None
    return str(path.resolve()), status.st_size, status.st_mtime_ns
