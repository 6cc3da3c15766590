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
    parser.add_argument("--watch", action="store_true", help="Keep scoring slides as they arrive, until stopped.")
    parser.add_argument("--settle", type=float, help="For --watch: the seconds for which a file must not change.")
    parser.add_argument("--device", help="cpu, cuda or cuda:N. By default a GPU, if one works.")
    parser.add_argument("--doctor", action="store_true", help="Check this machine and the models, and score nothing.")
    # The SDK's own options, such as --log-level, are left for it.
    options, sdk_options = parser.parse_known_args()
    if options.settle is not None and not options.watch:
        parser.error("--settle is for --watch")
    return options, sdk_options


def main() -> int:
    options, sdk_options = parse_options()
    soft, hard = resource.getrlimit(resource.RLIMIT_STACK)
    if 0 <= soft < STACK_BYTES and not 0 <= hard < STACK_BYTES:
        resource.setrlimit(resource.RLIMIT_STACK, (STACK_BYTES, hard))
    os.environ |= {"HF_HUB_OFFLINE": "1", "MLFLOW_DISABLE_TELEMETRY": "true"}
    os.environ.setdefault("HOLOSCAN_LOG_LEVEL", "WARN")
    os.environ |= {DEVICE_SETTING: options.device} if options.device else {}
    try:
        if not (options.watch or options.doctor):  # If the process is killed, this is what remains.
            write_status(options.output, "running", None, "started, and not finished")
        with never_silent():
            from monai_apps.deploy import app

            if options.doctor:
                from monai_apps.deploy.doctor import examine

                return examine(app.bundles_in(options.model))
            if options.watch:
                return app.watch(options.input, options.output, options.model, options.mpp, options.settle)
            return app.serve(options.input, options.output, options.model, options.mpp, sdk_options)
    except BaseException as error:
        if (explained := explain(error)) is None:
            traceback.print_exc()
        message, exit_status = explained or (f"error: {error!r}", 1)
        print(message, file=sys.stderr)
        with suppress(OSError, UserError):
            if not options.doctor and not isinstance(error, Busy):
                last = read_status(options.output)
                kept = {key: last[key] for key in ("scoring", "suspects", "given_up") if key in last}
                write_status(options.output, "failed", exit_status, message, **kept)
        return exit_status
