"""The command that scores slides."""

import typer

from monai_apps.cli.options import (
    Inputs,
    Models,
    Mpp,
    Out,
    TumorLabel,
    trained_folders,
)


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
    from monai_apps.inference.bundle import load_model

    models = [load_model(folder) for folder in folders]
    raise typer.Exit(batch.exit_status(batch.predict(cases, models, out)))
