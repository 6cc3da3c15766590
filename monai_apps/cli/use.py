"""Commands that put trained bundles to use."""

from typing import Annotated

import typer

from monai_apps.cli.options import MODEL_HELP, Inputs, Models, Mpp, Out, TumorLabel, trained_folders


def predict(
    inputs: Inputs,
    model: Models,
    out: Out,
    mpp: Mpp = None,
    tumor_label: TumorLabel = None,
) -> None:
    """Find the tumour, make the calls, and write heat maps and reports."""
    from monai_apps.cohort.inputs import gather_cases

    cases, folders = gather_cases(inputs, mpp=mpp, tumor_label=tumor_label, skip=out), trained_folders(model)

    from monai_apps.inference import batch
    from monai_apps.inference.model import load_model

    models = [load_model(folder) for folder in folders]
    raise typer.Exit(batch.exit_status(batch.predict(cases, models, out)))


def publish(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)],
    alias: Annotated[str, typer.Option(help="The alias that will point at this version.")] = "champion",
    name: Annotated[str | None, typer.Option(help="The name in the registry. Default: tumornet, bap1 or braf.")] = None,
) -> None:
    """Register a trained bundle in MLflow, without its eval folder."""
    from monai_apps.inference.sharing import publish_bundle
    from monai_apps.tracking.registry import model_folder

    print(publish_bundle(model_folder(model), name, alias))


def package(
    model: Models,
    out: Out,
    tag: Annotated[str, typer.Option(metavar="NAME:VERSION", help="The image's name.")] = "melapath:1.0",
    image: Annotated[bool, typer.Option(help="Build the image, if a Docker engine answers.")] = True,
) -> None:
    """Stage a MONAI Deploy app with these models, and build its image."""
    from monai_apps.deploy.package import package

    package(trained_folders(model), out, tag, image)
