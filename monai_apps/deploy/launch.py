"""The packaged app's entry point. Whatever happens, it ends with a status file and a true exit status."""

import argparse
import os
import resource
import sys
import traceback
from contextlib import suppress
from pathlib import Path

from monai_apps.base.errors import Busy, UserError, explain
from monai_apps.base.parallel import DEVICE_SETTING
from monai_apps.base.progress import never_silent
from monai_apps.output.status import read_status, write_status

STACK_BYTES = 32 * 2**20
"""What Holoscan asks for. With less it can crash."""
WATCH_STATE_KEYS = ("scoring", "suspects", "given_up")
"""What a watch keeps in the status file for its next start. A failure must not erase it."""


def main() -> int:
    """Run the app, and return its exit status."""
    options, sdk_options = parse_options()
    raise_stack_limit()
    set_environment(options.device)
    try:
        if not options.watch and not options.doctor:  # If the process is killed, this is what remains.
            write_status(options.output, "running", None, "started, and not finished")
        with never_silent():
            return run_app(options, sdk_options)
    except BaseException as error:
        message, exit_status = report_error(error)
        # The doctor writes nothing, and a busy folder's status file is another run's.
        if not options.doctor and not isinstance(error, Busy):
            write_failed_status(options.output, exit_status, message)
        return exit_status


def parse_options() -> tuple[argparse.Namespace, list[str]]:
    """Return our options, and the rest of the command line, such as --log-level, which is for the Deploy SDK."""
    parser = argparse.ArgumentParser(
        description="Find melanoma on H&E slides and predict BAP1 or BRAF. For research use."
    )
    parser.add_argument(
        "-i",
        "--input",
        type=Path,
        default=Path(os.environ.get("HOLOSCAN_INPUT_PATH", "input")),
        help="A folder of slides or DICOM series, one slide, or a manifest.",
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path(os.environ.get("HOLOSCAN_OUTPUT_PATH", "output")),
        help="The folder to write into.",
    )
    parser.add_argument(
        "-m",
        "--model",
        type=Path,
        default=Path(os.environ.get("HOLOSCAN_MODEL_PATH", "models")),
        help="The package's models folder.",
    )
    parser.add_argument("--mpp", type=float, help="µm per pixel, of slides with no usable scale.")
    parser.add_argument("--watch", action="store_true", help="Keep scoring slides as they arrive, until stopped.")
    parser.add_argument("--settle", type=float, help="For --watch: the seconds for which a file must not change.")
    parser.add_argument("--device", help="cpu, cuda or cuda:N. By default a GPU, if one works.")
    parser.add_argument("--doctor", action="store_true", help="Check this machine and the models, and score nothing.")
    options, sdk_options = parser.parse_known_args()
    if options.settle is not None and not options.watch:
        parser.error("--settle is for --watch")
    return options, sdk_options


def raise_stack_limit() -> None:
    """Raise the limit to `STACK_BYTES`, if it is lower and the system allows that. A negative limit means none."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_STACK)
    is_too_low = 0 <= soft_limit < STACK_BYTES
    may_be_raised = hard_limit < 0 or hard_limit >= STACK_BYTES
    if is_too_low and may_be_raised:
        resource.setrlimit(resource.RLIMIT_STACK, (STACK_BYTES, hard_limit))


def set_environment(device: str | None) -> None:
    """Keep the libraries offline and quiet, and choose the device. They read these settings when they are imported."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    os.environ.setdefault("HOLOSCAN_LOG_LEVEL", "WARN")
    if device:
        os.environ[DEVICE_SETTING] = device


def run_app(options: argparse.Namespace, sdk_options: list[str]) -> int:
    """Do what the options ask. The app is imported only now, so that a failed import also ends in the status file."""
    from monai_apps.deploy import app

    if options.doctor:
        from monai_apps.deploy.doctor import examine

        return examine(app.bundles_in(options.model))
    if options.watch:
        return app.watch(options.input, options.output, options.model, options.mpp, options.settle)
    return app.serve(options.input, options.output, options.model, options.mpp, sdk_options)


def report_error(error: BaseException) -> tuple[str, int]:
    """Print a user's mistake as one line, and a bug with its traceback. Return that line and the exit status."""
    explanation = explain(error)
    if explanation is None:
        traceback.print_exception(error)
        explanation = (f"error: {error!r}", 1)
    message, exit_status = explanation
    print(message, file=sys.stderr)
    return message, exit_status


def write_failed_status(output: Path, exit_status: int, message: str) -> None:
    """Record the failure, if the output folder can be written at all."""
    with suppress(OSError, UserError):
        previous = read_status(output)
        watch_state = {key: previous[key] for key in WATCH_STATE_KEYS if key in previous}
        write_status(output, "failed", exit_status, message, **watch_state)
