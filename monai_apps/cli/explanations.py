"""Commands that show why."""

from pathlib import Path
from typing import Annotated

import typer

from monai_apps.cli.options import (
    Device,
    Inputs,
    Models,
    Mpp,
    Out,
    Segmenter,
    TumorLabel,
    chosen_segmenter,
    trained_folders,
)


def explain(
    inputs: Inputs,
    model: Models,
    out: Out,
    tiles: Annotated[int, typer.Option(min=1, help="How many of each slide's highest tiles, and of its lowest.")] = 3,
    steps: Annotated[int, typer.Option(min=2, help="Steps from the baseline to the tile.")] = 25,
    samples: Annotated[int, typer.Option(min=1, help="Noisy copies to average; 1 adds no noise.")] = 4,
    segmenter: Segmenter = None,
    mpp: Mpp = None,
    tumor_label: TumorLabel = None,
    device: Device = None,
) -> None:
    """Draw saliency maps, and measure how much of the attribution falls on nuclei."""
    from monai_apps.cohort.inputs import gather_entries

    entries, folders = gather_entries(inputs, mpp=mpp, tumor_label=tumor_label, skip=out), trained_folders(model)

    from monai_apps.bundle.loading import load_model
    from monai_apps.explain.saliency import Explainer
    from monai_apps.pipeline.model import sharing_tumornet

    models = sharing_tumornet([load_model(folder) for folder in folders])
    raise typer.Exit(Explainer(models, chosen_segmenter(segmenter), out, tiles, steps, samples).run(entries))


def nuclei(
    inputs: Inputs,
    out: Out,
    model: Annotated[
        str | None, typer.Option("--model", metavar="TUMORNET", help="For slides with no outlines.")
    ] = None,
    external: Annotated[
        Path | None, typer.Option(help="The manifest of a second cohort to test the models on.")
    ] = None,
    segmenter: Segmenter = None,
    otsu_factor: Annotated[
        float | None, typer.Option(min=0.1, max=3, help="For the paper's recipe: 1.3; lower finds paler nuclei.")
    ] = None,
    mpp: Mpp = None,
    tumor_label: TumorLabel = None,
    device: Device = None,
) -> None:
    """Segment and measure nuclei; for a labelled cohort, test the features and fit models on them."""
    from monai_apps.cohort.inputs import gather_entries
    from monai_apps.nuclei.pathomics import Pathomics

    own, others = (
        gather_entries(paths, labelled=True, mpp=mpp, tumor_label=tumor_label, skip=out)
        for paths in (inputs, [external] if external else [])
    )
    tumornet = None
    for folder in trained_folders([model] if model else []):
        from monai_apps.bundle.loading import load_model

        tumornet = load_model(folder)
    imported = segmenter is None and otsu_factor is None and any(entry.nuclei for entry in (*own, *others))
    raise typer.Exit(
        Pathomics(out, tumornet, None if imported else chosen_segmenter(segmenter, otsu_factor)).run(own, others)
    )


def register(
    he: Annotated[Path, typer.Argument(metavar="HE", help="The H&E slide.")],
    ihc: Annotated[Path, typer.Argument(metavar="IHC", help="A neighbouring section.")],
    annotation: Annotated[Path, typer.Option(metavar="FILE", help="Outlines drawn on the IHC slide.")],
    out: Out,
    mpp: Mpp = None,
    he_mpp: Annotated[float | None, typer.Option(help="µm per pixel of the H&E slide. Overrides the file.")] = None,
    ihc_mpp: Annotated[float | None, typer.Option(help="The same, for the IHC slide.")] = None,
) -> None:
    """Carry outlines from an IHC section to the H&E slide, at any rotation, mirrored or not."""
    from monai_apps.explain.registration import open_named, register_outlines

    print(register_outlines(open_named(he, he_mpp, mpp), open_named(ihc, ihc_mpp, mpp), annotation, out))


def overlap(
    manifest: Annotated[Path, typer.Argument(metavar="MANIFEST", help="With ihc_annotation, and perhaps ihc_slide.")],
    model: Models,
    out: Out,
    stain_label: Annotated[str | None, typer.Option(help="The name of the outlines that are the stained area.")] = None,
    mpp: Mpp = None,
    tumor_label: TumorLabel = None,
    device: Device = None,
) -> None:
    """Compare tile probabilities inside and outside the stained area, on every slide."""
    from monai_apps.cohort.manifest import read_manifest

    entries, folders = read_manifest(manifest, labelled=False, mpp=mpp, tumor_label=tumor_label), trained_folders(model)

    from monai_apps.bundle.loading import load_model
    from monai_apps.explain.overlap import compare_cohort
    from monai_apps.pipeline.model import sharing_tumornet

    raise typer.Exit(
        compare_cohort(entries, sharing_tumornet([load_model(folder) for folder in folders]), stain_label, out)
    )
