"""The packaged app's entry point. Whatever happens, it ends with a status file and a true exit status."""

import argparse
import os
import resource
import sys
import traceback
from contextlib import suppress
from pathlib import Path

from monai_apps.deploy.status import write_status
from monai_apps.errors import UserError, explain

# What Holoscan asks for; with less it can crash.
STACK_BYTES = 32 * 2**20


def parse_options() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        description="Find melanoma on H&E slides and predict BAP1 or BRAF. For research use."
    )
    for name, default, what in (
        ("input", "input", "A folder of slides or DICOM series, one slide, or a manifest."),
        ("output", "output", "The folder to write into."),
        ("model", "models", "The package's models folder."),
    ):
        default = os.environ.get(f"HOLOSCAN_{name.upper()}_PATH", default)
        parser.add_argument(f"-{name[0]}", f"--{name}", type=Path, default=Path(default), help=what)
    parser.add_argument("--mpp", type=float, help="µm per pixel, of slides with no usable scale.")
    # The SDK's own options, such as --log-level, are left for it.
    return parser.parse_known_args()


def main() -> int:
    options, sdk_options = parse_options()
    soft, hard = resource.getrlimit(resource.RLIMIT_STACK)
    if 0 <= soft < STACK_BYTES and not 0 <= hard < STACK_BYTES:
        resource.setrlimit(resource.RLIMIT_STACK, (STACK_BYTES, hard))
    os.environ |= {"HF_HUB_OFFLINE": "1", "MLFLOW_DISABLE_TELEMETRY": "true"}
    os.environ.setdefault("HOLOSCAN_LOG_LEVEL", "WARN")
    try:
        # If the process is killed, this is what remains.
        write_status(options.output, "running", None, "started, and not finished")
        from monai_apps.deploy.app import serve

        return serve(options.input, options.output, options.model, options.mpp, sdk_options)
    except BaseException as error:
        if (explained := explain(error)) is None:
            traceback.print_exc()
        message, exit_status = explained or (f"error: {error!r}", 1)
        print(message, file=sys.stderr)
        with suppress(OSError, UserError):
            write_status(options.output, "failed", exit_status, message)
        return exit_status
