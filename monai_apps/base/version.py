"""Which code is running."""

import json
import shutil
import subprocess
from functools import cache
from importlib.metadata import distribution
from pathlib import Path


@cache
def code_version() -> str:
    """The release, and the commit if the package runs from a checkout or was installed from git."""
    package = distribution("melapath")
    commit = json.loads(package.read_text("direct_url.json") or "{}").get("vcs_info", {}).get("commit_id", "")[:12]
    checkout = Path(__file__).parents[2]
    if (checkout / ".git").exists() and shutil.which("git"):
        describe = ["git", "describe", "--always", "--dirty", "--abbrev=12"]
        commit = subprocess.run(describe, cwd=checkout, capture_output=True, text=True, check=False).stdout.strip()
    return f"{package.version}+{commit}" if commit else package.version
