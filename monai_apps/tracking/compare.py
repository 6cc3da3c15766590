"""`melapath compare`: find the runs, on disk or in MLflow, and write their ranking and paired tests."""

import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from monai_apps.base.errors import UserError
from monai_apps.evaluation.comparison import RunResults
from monai_apps.output.ownership import claim
from monai_apps.reports.cohort.comparison import COMPARISON_FILES, write_comparison
from monai_apps.tracking.client import connect
from monai_apps.tracking.registry import find_version
from monai_apps.tracking.runs import RESULTS_ARTIFACT


def compare(names: Sequence[str], out: Path) -> str:
    if len(set(names)) < 2:
        raise UserError("one run is no comparison; name two or more")
    runs = [find_results(name) for name in dict.fromkeys(names)]
    uses = Counter(run.name for run in runs)
    runs = [
        replace(run, name=name) if uses[run.name] > 1 else run
        for run, name in zip(runs, dict.fromkeys(names), strict=True)
    ]
    with claim(out, COMPARISON_FILES, [Path(name) / part for name in names for part in ("eval", "paired_tests.csv")]):
        return write_comparison(out, runs)


def find_results(name: str) -> RunResults:
    """`name` is a trained bundle's folder, a registry address, or the id or name of a run in MLflow."""
    if Path(name).is_dir():
        return RunResults.read(name, Path(name) / "eval" if (Path(name) / "eval").is_dir() else Path(name))
    client = connect()
    from mlflow.exceptions import MlflowException

    run_id = find_version(client, name).tags["training_run"] if name.startswith("models:") else name
    try:
        run = client.get_run(run_id)
    except MlflowException:
        experiments = [experiment.experiment_id for experiment in client.search_experiments()]
        named = [] if "'" in name else client.search_runs(experiments, f"attributes.run_name = '{name}'")
        if len(named) != 1:
            raise UserError(
                f"{name}: no such folder, and {len(named)} runs of that name in MLflow; give a folder or a run's id"
            ) from None
        run = named[0]
    with tempfile.TemporaryDirectory() as folder:
        if client.list_artifacts(run.info.run_id, RESULTS_ARTIFACT):
            client.download_artifacts(run.info.run_id, RESULTS_ARTIFACT, folder)
        return RunResults.read(run.info.run_name if name == run.info.run_id else name, Path(folder) / RESULTS_ARTIFACT)
