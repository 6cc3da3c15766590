"""Each command imports what it needs when it runs: torch alone takes seconds, and `--help` needs none of it."""

import io
import sys
import warnings
from typing import Any

import typer
from typer.core import TyperCommand

from monai_apps.base.errors import UserError, explain
from monai_apps.base.progress import never_silent
from monai_apps.cli import bundles, cohorts, evaluation, explanations, prediction, studies, training


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """A bundle's messages name its keys as MONAI's command takes them, so users try that here too."""
        options = {name for one in self.get_params(ctx) for name in (*one.opts, *one.secondary_opts)}
        typed = (word.partition("=")[0] for word in args if word.startswith("--"))
        name = next((name for name in typed if name not in ("--", *options)), None)
        if name and "--set" in options:
            raise UserError(f"no such option: {name}; see --help, or give a bundle's key as --set {name[2:]}=VALUE")
        return super().parse_args(ctx, args)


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
    app.command(cls=Command, short_help=command.__doc__)(command)  # Or the list of commands cuts each one short.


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
