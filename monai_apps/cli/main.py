"""Each command imports what it needs when it runs: torch alone takes seconds, and `--help` needs none of it."""

import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer

from monai_apps.errors import explain

app = typer.Typer(
    help="Find melanoma on H&E slides, and predict BAP1 loss or BRAF mutation. For research use.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Inputs = Annotated[list[Path], typer.Argument(metavar="INPUT...", help="A manifest, slide files or a folder.")]
Out = Annotated[Path, typer.Option(metavar="DIR", help="The folder to write into.")]
Manifest = Annotated[Path, typer.Option(metavar="FILE", help="The cohort's table, one row a slide.")]
Mpp = Annotated[
    float | None, typer.Option(help="µm per pixel. Overrides the slide files, but not the manifest's mpp column.")
]
TumorLabel = Annotated[str | None, typer.Option(help="The name of the outlines that are tumour; commas join several.")]
MODEL_HELP = "A trained bundle's folder, or models:/NAME@ALIAS."


@app.command()
def demo(out: Out = Path("melapath-demo")) -> None:
    """Draw a synthetic cohort, train all three bundles on it, and predict."""
    from monai_apps.demo.run import run_demo

    raise typer.Exit(run_demo(out))


@app.command()
def tiles(
    inputs: Inputs,
    out: Out,
    tile_um: Annotated[float, typer.Option(help="A tile's side on the glass, in µm.")] = 149.5,
    tile_px: Annotated[int, typer.Option(help="A tile's side for the network, in pixels.")] = 299,
    max_background: Annotated[float, typer.Option(help="The share of glass that a tile may hold.")] = 0.5,
    save: Annotated[bool, typer.Option("--save", help="Also write every tile as a PNG.")] = False,
    mpp: Mpp = None,
    tumor_label: TumorLabel = None,
) -> None:
    """Check a cohort: list each slide's tiles, and draw them with its outlines."""
    from monai_apps.cohort.inputs import gather_cases
    from monai_apps.reports.cohort_check import check_cohort
    from monai_apps.slides.grid import Tiling

    tiling = Tiling(tile_um, tile_px, max_background)
    cases = gather_cases(inputs, labelled=True, mpp=mpp, tumor_label=tumor_label, skip=out)
    table = check_cohort(cases, tiling, out, save)
    counts = ", ".join(f"{count} {status}" for status, count in table.status.value_counts().items())
    print(f"{counts}; {table.tiles.sum()} tiles: {out / 'slides.csv'}")
    raise typer.Exit(int((table.status == "failed").any()))


@app.command()
def predict(
    inputs: Inputs,
    model: Annotated[list[str], typer.Option("--model", metavar="MODEL", help=f"{MODEL_HELP} Repeats.")],
    out: Out,
    mpp: Mpp = None,
    tumor_label: TumorLabel = None,
) -> None:
    """Find the tumour, make the calls, and draw heat maps."""
    from monai_apps.cohort.inputs import gather_cases
    from monai_apps.inference.stored import read_trained
    from monai_apps.tracking.registry import model_folder

    cases = gather_cases(inputs, mpp=mpp, tumor_label=tumor_label, skip=out)
    folders = [model_folder(one) for one in model]
    for folder in folders:
        read_trained(folder)

    from monai_apps.inference import batch
    from monai_apps.inference.model import load_model

    raise typer.Exit(batch.exit_status(batch.predict(cases, [load_model(folder) for folder in folders], out)))


@app.command()
def evaluate(
    predictions: Annotated[Path, typer.Argument(metavar="PREDICTIONS.csv", help="From melapath or any other tool.")],
    manifest: Manifest,
    out: Out,
    mpp: Mpp = None,
    tumor_label: TumorLabel = None,
) -> None:
    """Judge predictions against a manifest's labels, with intervals that resample patients."""
    from monai_apps.cohort.manifest import read_manifest
    from monai_apps.reports.evaluation import summary, write_evaluation
    from monai_apps.stats.scores import read_scores

    cases = read_manifest(manifest, mpp=mpp, tumor_label=tumor_label)
    print(summary(write_evaluation(out, read_scores(predictions, cases))))


@app.command()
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


@app.command()
def compare(
    runs: Annotated[
        list[str], typer.Argument(metavar="RUN...", help="A trained bundle's folder, or a run's id or name in MLflow.")
    ],
    out: Out,
) -> None:
    """Rank runs on their validation patients, and test them against each other."""
    from monai_apps.tracking.compare import compare

    print(compare(runs, out))


@app.command()
def publish(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)],
    alias: Annotated[str, typer.Option(help="The alias that will point at this version.")] = "champion",
    name: Annotated[str | None, typer.Option(help="The name in the registry. Default: tumornet, bap1 or braf.")] = None,
) -> None:
    """Register a trained bundle in MLflow, without its eval folder."""
    from monai_apps.inference.stored import publish_bundle
    from monai_apps.tracking.registry import model_folder

    print(publish_bundle(model_folder(model), name, alias))


@app.command()
def ui(port: Annotated[int, typer.Option(help="The port on 127.0.0.1.")] = 5000) -> None:
    """Show the runs in MLflow's own page, to this machine only and with telemetry off."""
    from monai_apps.tracking.client import serve_ui

    serve_ui(port)


def main() -> None:
    # `import monai` imports Holoscan where the deploy extra is installed; only the packaged app runs it.
    warnings.filterwarnings("ignore", "Current stack size")
    try:
        app()
    except Exception as error:
        if (explained := explain(error)) is None:
            raise
        print(explained[0], file=sys.stderr)
        sys.exit(explained[1])
