"""Commands that make trained bundles."""

from pathlib import Path
from typing import Annotated

import typer

from monai_apps.base.errors import UserError
from monai_apps.cli.options import (
    Device,
    Manifest,
    Model,
    Mpp,
    Out,
    Overlays,
    Segmenter,
    Settings,
    TumorLabel,
    chosen_segmenter,
    trained_folders,
)


def demo(out: Out = Path("melapath-demo")) -> None:
    """Draw a synthetic cohort, train all three bundles on it, and predict."""
    from monai_apps.demo.run import run_demo

    raise typer.Exit(run_demo(out))


def train(
    bundle: Annotated[
        str, typer.Argument(metavar="BUNDLE", help="tumornet, bap1, braf, nuclei, or a bundle's folder.")
    ],
    manifest: Manifest,
    out: Out,
    overlay: Overlays = None,
    setting: Settings = None,
    device: Device = None,
) -> None:
    """Train a bundle, as python -m monai.bundle run training does."""
    from monai_apps.bundle.overlays import parse_settings, refuse_unknown

    refuse_unknown(bundle, overlay or [], settings := parse_settings(setting or [], ["manifest", "output_dir"]))

    from monai_apps.training.launch import train

    train(bundle, overlay or [], settings | {"manifest": manifest, "output_dir": out})


def experiment(
    name: Annotated[str, typer.Argument(metavar="NAME", help="Such as bap1 or braf-transfer, or a YAML file.")],
    manifest: Manifest,
    out: Out,
    overlay: Overlays = None,
    setting: Settings = None,
    external: Annotated[Path | None, typer.Option(help="The manifest of a second cohort to test on.")] = None,
    tumornet: Annotated[str | None, typer.Option(help="For members that do not train their own.")] = None,
    mpp: Mpp = None,
    tumor_label: TumorLabel = None,
    device: Device = None,
) -> None:
    """Run one of the papers' experiments: its trainings, tables and figures."""
    from monai_apps.bundle.overlays import parse_settings
    from monai_apps.experiments.plan import SET_BY_THE_SWEEP, read_plan
    from monai_apps.experiments.sweep import Sweep

    about_slides = {key: value for key, value in {"mpp": mpp, "tumor_label": tumor_label}.items() if value is not None}
    plan = read_plan(name, overlay or [], parse_settings(setting or [], SET_BY_THE_SWEEP) | about_slides)
    raise typer.Exit(Sweep(plan, manifest, out, external, tumornet).run())


def fuse(
    model: Model,
    manifest: Manifest,
    out: Out,
    columns: Annotated[str, typer.Option(help="Columns of the manifest, separated by commas.")] = "",
    nuclear_features: Annotated[str, typer.Option(help="Such as area_um2,eccentricity.")] = "",
    segmenter: Segmenter = None,
    independent: Annotated[
        bool, typer.Option("--independent", help="A model with no eval/splits.csv saw none of these patients.")
    ] = False,
    mpp: Mpp = None,
    tumor_label: TumorLabel = None,
    device: Device = None,
) -> None:
    """Make a trained bundle that adds clinical data and nuclear features to the image score."""
    from monai_apps.bundle.trained import read_trained
    from monai_apps.cohort.manifest import read_manifest

    (folder,) = trained_folders([model])
    entries = read_manifest(manifest, tasks=[read_trained(folder).task], mpp=mpp, tumor_label=tumor_label)

    from monai_apps.study.fuse import fuse

    clinical, nuclear = (
        [name.strip() for name in names.split(",") if name.strip()] for names in (columns, nuclear_features)
    )
    if segmenter and not nuclear:
        raise UserError("--segmenter is for --nuclear-features; add those, or leave it out")
    raise typer.Exit(
        fuse(folder, entries, clinical, nuclear, chosen_segmenter(segmenter if nuclear else "paper"), out, independent)
    )
