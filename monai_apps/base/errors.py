"""The three ways in which work ends without an answer."""

import errno
import importlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType

SHOWN_PROBLEMS = 20
WRITE_FIXES = {
    **dict.fromkeys([errno.ENOSPC, errno.EDQUOT, errno.EFBIG], "make room and run the same command again"),
    **dict.fromkeys([errno.EACCES, errno.EROFS], "check the permissions, or choose another folder"),
    errno.EEXIST: "move it away, or choose another output folder",
}


class UserError(Exception):
    """A mistake that the user can mend. The message names the file, the cause and the fix."""

    exit_status = 2


class NoSlides(UserError):
    """A folder or a manifest holds none."""


class Busy(UserError):
    """Another run holds the folder."""


class SlideError(UserError):
    """One slide is unusable: its status is `failed`."""

    exit_status = 1
    status = "failed"


class NoCall(Exception):
    """The slide was read, but holds no honest answer."""

    status = "no_call"


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and all that it wraps."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def explain(error: BaseException) -> tuple[str, int] | None:
    """The line and exit status for an error that is no bug of ours, however deeply MONAI has wrapped it."""
    for cause in causes(error):
        if isinstance(cause, UserError):
            return f"error: {cause}", cause.exit_status
        if isinstance(cause, OSError) and cause.errno in WRITE_FIXES:
            where = f"{cause.filename}: " if cause.filename else ""
            return f"error: {where}{cause.strerror}; {WRITE_FIXES[cause.errno]}", 2
    return None


@contextmanager
def unwrapped() -> Iterator[None]:
    """MONAI raises its own error around a component's. A user's mistake comes out as it was raised."""
    try:
        yield
    except RuntimeError as error:
        if mistake := next((cause for cause in causes(error) if isinstance(cause, UserError)), None):
            raise mistake from mistake.__cause__
        raise


def listed(problems: Sequence[str]) -> str:
    """One problem stays on the message's line; several get a line each."""
    if len(problems) == 1:
        return problems[0]
    lines = [f"{len(problems)} problems", *problems[:SHOWN_PROBLEMS]]
    if len(problems) > SHOWN_PROBLEMS:
        lines.append(f"and {len(problems) - SHOWN_PROBLEMS} more")
    return "\n  ".join(lines)


def some(names: Sequence[str], count: int = 3) -> str:
    more = f" and {len(names) - count} more" if len(names) > count else ""
    return ", ".join(names[:count]) + more


def remarks(*parts: str | None) -> str:
    """Those that say something, on one line."""
    return "; ".join(filter(None, parts))


def require_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(f'this needs the {extra} extra; in melapath\'s folder, run pip install ".[{extra}]"') from error
