"""The app's requirements, pinned to the versions that are installed here."""

from importlib.metadata import PackageNotFoundError, distribution

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from monai_apps.base.errors import UserError

# Prediction never imports these.
TRAINING_ONLY = {"captum", "mlflow", "scikit-learn", "statsmodels", "fire", "flask"}
# The Deploy SDK's Triton client asks for this load tester. It is never imported, and has wheels for few systems.
# OpenVINO asks for its telemetry, which melapath keeps it from loading.
UNPINNED = {"perf-analyzer", "openvino-telemetry"}


def pinned_requirements(extras: set[str]) -> list[str]:
    """Everything that melapath with `extras` needs, at any depth."""
    versions: dict[str, str] = {}
    seen, waiting = set(), [("melapath", extra) for extra in ("", *extras)]
    while waiting:
        name, extra = waiting.pop()
        if (name, extra) in seen or name in TRAINING_ONLY | UNPINNED:
            continue
        seen.add((name, extra))
        try:
            package = distribution(name)
        except PackageNotFoundError as error:
            wanted = ",".join(sorted(extras))
            raise UserError(f'{name} is not installed; in melapath\'s folder, run pip install ".[{wanted}]"') from error
        # A local label, as in 2.14.1+cpu, names a build that PyPI does not have.
        versions[name] = package.version.partition("+")[0]
        for needed in map(Requirement, package.requires or []):
            if needed.marker is None or needed.marker.evaluate({"extra": extra}):
                waiting += [(canonicalize_name(needed.name), own) for own in ("", *needed.extras)]
    return sorted(f"{name}=={version}" for name, version in versions.items() if name != "melapath")
