"""Which code is running."""

import json
import shutil
import subprocess
from functools import cache
from importlib.metadata import Distribution, distribution
from pathlib import Path

COMMIT_LENGTH = 12


@cache
def code_version() -> str:
    """Return the release, with the commit if the package runs from a checkout or was installed from git."""
    package = distribution("melapath")
    checkout = Path(__file__).parents[2]
    if (checkout / ".git").exists() and shutil.which("git"):
        commit = checked_out_commit(checkout)
    else:
        commit = installed_commit(package)
    return f"{package.version}+{commit}" if commit else package.version


def checked_out_commit(checkout: Path) -> str:
    command = ["git", "describe", "--always", "--dirty", f"--abbrev={COMMIT_LENGTH}"]
    return subprocess.run(command, cwd=checkout, capture_output=True, text=True, check=False).stdout.strip()


def installed_commit(package: Distribution) -> str:
    """Return the commit that pip noted when it installed the package from git, or an empty text."""
    origin = json.loads(package.read_text("direct_url.json") or "{}")
    return origin.get("vcs_info", {}).get("commit_id", "")[:COMMIT_LENGTH]
