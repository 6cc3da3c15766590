"""How much memory is left, and running out of it as the failure of one slide."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from monai_apps.base.errors import SlideError

PROC = Path("/proc")
CGROUPS = Path("/sys/fs/cgroup")
MORE_MEMORY = "run it with more memory"
TORCH_ALLOCATOR_FAILED = "can't allocate memory"
"""On a CPU, torch raises a plain RuntimeError with these words."""


def free_bytes() -> float:
    """Return how much more this process can take before Linux would kill it. Elsewhere, no limit is known."""
    try:
        on_machine = bytes_in(PROC / "meminfo", "MemAvailable")
        taken = bytes_in(PROC / "self/status", "RssAnon")
    except (OSError, IndexError):
        return float("inf")
    return min([on_machine, *(limit - taken for limit in cgroup_limits())])


def bytes_in(file: Path, key: str) -> int:
    return 1024 * int(re.findall(rf"{key}:\s+(\d+) kB", file.read_text())[0])


def cgroup_limits() -> Iterator[int]:
    """Yield the limits that a container or a cluster's job has, on its own cgroup and on those above it."""
    with suppress(OSError):
        for line in (PROC / "self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers not in ("", "memory"):  # Version 2 of cgroups names no controller.
                continue
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                with suppress(OSError, ValueError):  # With no limit, the file is missing or says "max".
                    yield int((CGROUPS / controllers / folder / name).read_text())


def require_memory(needed_bytes: float, what: str) -> None:
    """Refuse work that would get the whole process killed."""
    free = free_bytes()
    if needed_bytes > free:
        cause = f"{what} takes about {needed_bytes / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB is free"
        raise SlideError(cause, MORE_MEMORY)


@contextmanager
def within_memory(what: str) -> Iterator[None]:
    """Raise a `SlideError` if the block runs out of memory, so that the other slides go on."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and TORCH_ALLOCATOR_FAILED not in str(error):
            raise
        raise SlideError(f"{what} does not fit in memory", MORE_MEMORY) from None
