"""What the benchmarks share. The figures and their commands are in docs/measurements.md."""

import os
import resource
from pathlib import Path
from typing import Annotated, Any

import pandas as pd
import typer

Out = Annotated[Path, typer.Option(help="A folder for slides, bundles and results.")]


def new_app() -> typer.Typer:
    return typer.Typer(add_completion=False, pretty_exceptions_enable=False, no_args_is_help=True)


def reference(path: str) -> Path:
    if "MELAPATH_REFERENCE_DATA" not in os.environ:
        raise SystemExit("error: set MELAPATH_REFERENCE_DATA to the folder of public reference data")
    return Path(os.environ["MELAPATH_REFERENCE_DATA"]) / path


def quick(model: str, manifest: Path, folder: Path, *overlays: str, **settings: Any) -> Path:
    from monai_apps.training.launch import train

    train(model, ["quick", *overlays], {"manifest": str(manifest), "output_dir": str(folder), **settings})
    return folder


def print_table(rows: list[dict[str, Any]] | pd.DataFrame) -> None:
    print(pd.DataFrame(rows).round(3).to_string(index=False), flush=True)


def peak_gb() -> float:
    """This process, and the most that each of its living helpers has held."""
    from monai_apps.slides.isolation import idle_helpers

    statuses = [Path(f"/proc/{helper.process.pid}/status").read_text() for helper in idle_helpers]
    helpers = sum(int(status.partition("VmHWM:")[2].split()[0]) for status in statuses)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss + helpers) * 1024 / 1e9
