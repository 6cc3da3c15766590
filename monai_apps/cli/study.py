"""Commands that judge and combine models."""

from pathlib import Path
from typing import Annotated

import typer

from monai_apps.cli.options import Manifest, Model, Mpp, Out, TumorLabel, trained_folders


def evaluate(
    predictions: Annotated[Path, typer.Argument(metavar="PREDICTIONS.csv", help="From melapath or any other tool.")],
    manifest: Manifest,
    out: Out,
    model: Annotated[
        list[str] | None,
        typer.Option("--model", metavar="MODEL", help="The bundle that predicted, if it has moved. Repeats."),
    ] = None,
    independent: Annotated[
        bool, typer.Option("--independent", help="The model saw none of these patients, whatever their names.")
    ] = False,
    mpp: Mpp = None,
    tumor_label: TumorLabel = None,
) -> None:
    """Judge predictions against a manifest's labels, with intervals that resample patients."""
    from monai_apps.cohort.manifest import read_manifest
    from monai_apps.inference.evaluate import evaluate

    cases = read_manifest(manifest, mpp=mpp, tumor_label=tumor_label)
    print(evaluate(predictions, cases, trained_folders(model or []), out, independent))


def experiment(
    name: Annotated[str, typer.Argument(metavar="NAME", help="Such as bap1 or braf-transfer, or a YAML file.")],
    manifest: Manifest,
    out: Out,
    overlay: Annotated[list[str] | None, typer.Option(help="For every member, such as quick. Repeats.")] = None,
    setting: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="For every member. Repeats.")
    ] = None,
    external: Annotated[Path | None, typer.Option(help="The manifest of a second cohort to test on.")] = None,
    tumornet: Annotated[str | None, typer.Option(help="For members that do not train their own.")] = None,
    mpp: Mpp = None,
    tumor_label: TumorLabel = None,
) -> None:
    """Run one of the papers' experiments: its trainings, tables and figures."""
    from monai_apps.training.experiment import Sweep
    from monai_apps.training.experiment_plan import parse_settings, read_plan

    about_slides = {key: value for key, value in {"mpp": mpp, "tumor_label": tumor_label}.items() if value is not None}
    plan = read_plan(name, overlay or [], parse_settings(setting or []) | about_slides)
    raise typer.Exit(Sweep(plan, manifest, out, external, tumornet).run())


def compare(
    runs: Annotated[
        list[str], typer.Argument(metavar="RUN...", help="A trained bundle's folder, or a run's id or name in MLflow.")
    ],
    out: Out,
) -> None:
    """Rank runs on their validation patients, and test them against each other."""
    from monai_apps.tracking.compare import compare

    print(compare(runs, out))


def fuse(
    model: Model,
    manifest: Manifest,
    out: Out,
    columns: Annotated[str, typer.Option(help="Columns of the manifest, separated by commas.")] = "",
    nuclear_features: Annotated[str, typer.Option(help="Such as area_um2,eccentricity.")] = "",
    independent: Annotated[
        bool, typer.Option("--independent", help="A model with no eval/splits.csv saw none of these patients.")
    ] = False,
    mpp: Mpp = None,
    tumor_label: TumorLabel = None,
) -> None:
    """Make a trained bundle that adds clinical data and nuclear features to the image score."""
    from monai_apps.cohort.manifest import read_manifest

    cases, (folder,) = read_manifest(manifest, mpp=mpp, tumor_label=tumor_label), trained_folders([model])

    from monai_apps.training.fuse import fuse

    clinical, nuclear = (
        [name.strip() for name in names.split(",") if name.strip()] for names in (columns, nuclear_features)
    )
    raise typer.Exit(fuse(folder, cases, clinical, nuclear, out, independent))


def ui(port: Annotated[int, typer.Option(help="The port on 127.0.0.1.")] = 5000) -> None:
    """Show the runs in MLflow's own page, to this machine only and with telemetry off."""
    from monai_apps.tracking.client import serve_ui

    serve_ui(port)
