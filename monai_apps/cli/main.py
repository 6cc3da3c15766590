"""Each command imports what it needs when it runs: torch alone takes seconds, and `--help` needs none of it."""

import io
import sys
import warnings

import typer

from monai_apps.cli import bundles, cohorts, evaluation, explanations, prediction, studies, training
from monai_apps.errors import explain
from monai_apps.progress import never_silent

app = typer.Typer(
    help="Find melanoma on H&E slides, and predict BAP1 loss, BRAF mutation or your own label. For research use.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    *(training.demo, cohorts.manifest, cohorts.tiles, training.train, prediction.predict, prediction.view),
    *(studies.features, studies.crossval, studies.calibrate),
    *(evaluation.evaluate, training.experiment, evaluation.compare, training.fuse, evaluation.ui),
    *(explanations.explain, explanations.nuclei, explanations.register, explanations.overlap),
    *(bundles.upgrade, bundles.publish, bundles.package, bundles.doctor),
):
    app.command(short_help=command.__doc__)(command)  # Or the list of commands cuts each one short.


def main() -> None:
    # `import monai` imports Holoscan where the deploy extra is installed; only the packaged app runs it.
    warnings.filterwarnings("ignore", "Current stack size")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Clusters often run jobs in an ASCII locale.
    try:
        with never_silent():
            app()
    except Exception as error:
        if (explained := explain(error)) is None:
            raise
        print(explained[0], file=sys.stderr)
        sys.exit(explained[1])
