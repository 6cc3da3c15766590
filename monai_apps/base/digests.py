"""Short names for values and for files' contents."""

import hashlib
import json
from pathlib import Path

WHOLE_BYTES = 4 * 2**20
SAMPLES, SAMPLE_BYTES = 64, 2**14


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:16]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sampled_digest(path: Path) -> str:
    """Of all of a small file; of a large one, of its size and a megabyte spread from its start to its end."""
    size = path.stat().st_size
    if size <= WHOLE_BYTES:
        return file_digest(path)[:16]
    hashed = hashlib.sha256(str(size).encode())
    with path.open("rb", buffering=0) as file:
        for number in range(SAMPLES):
            file.seek((size - SAMPLE_BYTES) * number // (SAMPLES - 1))
            hashed.update(file.read(SAMPLE_BYTES))
    return hashed.hexdigest()[:16]


def stamp(path: Path) -> tuple[str, int, int] | None:
    """Tells versions of a file apart without reading it."""
    try:
        status = path.stat()
    except OSError:
        return None
    return str(path.resolve()), status.st_size, status.st_mtime_ns
