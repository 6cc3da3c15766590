"""The requirements.txt of a MONAI Deploy package: the versions in the environment that runs `melapath package`."""

from importlib.metadata import Distribution, PackageNotFoundError, distribution

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from monai_apps.base.errors import UserError

NOT_FOR_PREDICTION = {"captum", "mlflow", "scikit-learn", "statsmodels", "fire", "flask"}
"""Prediction never imports these."""
NEVER_IMPORTED = {
    # The Deploy SDK's Triton client asks for this load tester. It is never imported, and has wheels for few systems.
    "perf-analyzer",
    # OpenVINO asks for this, but `runtime.openvino_engine` blocks its import.
    "openvino-telemetry",
}
DISTRIBUTION = "melapath"
"""The name under which pip knows the package `monai_apps`."""
NO_EXTRA = ""


def pinned_requirements(extras: set[str]) -> list[str]:
    """Return `name==version` for everything that melapath with `extras` needs, at any depth."""
    versions: dict[str, str] = {}
    visited = set()
    to_visit = [(DISTRIBUTION, extra) for extra in (NO_EXTRA, *extras)]
    while to_visit:
        name, extra = to_visit.pop()
        if (name, extra) in visited or name in NOT_FOR_PREDICTION | NEVER_IMPORTED:
            continue
        visited.add((name, extra))
        try:
            installed = distribution(name)
        except PackageNotFoundError as error:
            wanted = ",".join(sorted(extras))
            remedy = f'in melapath\'s folder, run pip install ".[{wanted}]"'
            raise UserError(f"{name} is not installed", remedy) from error
        # A local label, as in 2.14.1+cpu, names a build that PyPI does not have.
        versions[name] = installed.version.partition("+")[0]
        to_visit += direct_dependencies(installed, extra)
    return sorted(f"{name}=={version}" for name, version in versions.items() if name != DISTRIBUTION)


def direct_dependencies(installed: Distribution, extra: str) -> list[tuple[str, str]]:
    """Return what a package with one extra needs on this system, as pairs of a package and an extra of it."""
    dependencies: list[tuple[str, str]] = []
    for requirement in map(Requirement, installed.requires or []):
        if requirement.marker is None or requirement.marker.evaluate({"extra": extra}):
            name = canonicalize_name(requirement.name)
            dependencies += [(name, needed_extra) for needed_extra in (NO_EXTRA, *requirement.extras)]
    return dependencies
