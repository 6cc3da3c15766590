"""`melapath package`: stage the app with its models, and build the image where there is a Docker engine."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import yaml

from monai_apps.deploy.requirements import pinned_requirements
from monai_apps.errors import UserError
from monai_apps.files import claim, file_digest, write_text
from monai_apps.inference.stored import INFERENCE_CONFIG, copy_shareable, read_finished
from monai_apps.progress import say
from monai_apps.version import code_version

PACKAGE = Path(__file__).parents[1]
STAGED = PACKAGE / "deploy/staged"
NOT_NEEDED = ("__pycache__", "staged", "bundles", "mlflow", "training", "demo", "explain", "cli")
CHECKSUMS = "SHA256SUMS"
TAG = re.compile(r"(?P<name>[a-z0-9]+([._/-][a-z0-9]+)*):(?P<version>\w[\w.-]*)", re.ASCII)
FINAL_LAYER = 'ARG BASE\nFROM ${BASE}\nENTRYPOINT ["/bin/sh", "/opt/holoscan/app/entrypoint.sh"]\n'


def stage(bundles: Sequence[Path], out: Path) -> None:
    trained = {read_finished(root).model: root for root in bundles}
    if len(trained) < len(bundles):
        raise UserError("two models of one kind would write the same files; package them separately")
    for name, root in trained.items():
        if name != "tumornet" and "tumornet" not in trained and not read_finished(root).has_tumornet:
            raise UserError(f"{root} holds no TumorNet, and a hospital's slides have no outlines; add one with --model")
    configs = [yaml.safe_load((root / INFERENCE_CONFIG).read_bytes()) for root in bundles]
    needs_transformers = any("config" in json.loads(one["network_def"].get("description", "{}")) for one in configs)
    requirements = pinned_requirements({"deploy", "foundation"} if needs_transformers else {"deploy"})
    clear(out, bundles)
    app = out / "app"
    write_text(out / CHECKSUMS, "")
    shutil.copytree(STAGED, app, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copytree(PACKAGE, app / PACKAGE.name, ignore=shutil.ignore_patterns(*NOT_NEEDED))
    settings = yaml.safe_load((STAGED / "app.yaml").read_bytes())
    settings["application"]["version"] = version("melapath")
    write_text(app / "app.yaml", yaml.safe_dump(settings))
    write_text(app / "requirements.txt", "\n".join(requirements) + "\n")
    # So that the app knows its version without being installed.
    write_text(
        app / "melapath.dist-info/METADATA", f"Metadata-Version: 2.1\nName: melapath\nVersion: {code_version()}\n"
    )
    for name, root in trained.items():
        copy_shareable(root, out / "models" / name)
    for config in out.glob("models/**/configs/train.yaml"):
        config.unlink()  # It holds paths of the training machine, and a folder can be named after a patient.
    write_text(out / "final/Dockerfile", FINAL_LAYER)
    files = sorted(file for folder in ("app", "models") for file in (out / folder).rglob("*") if file.is_file())
    write_text(out / CHECKSUMS, "".join(f"{file_digest(file)}  {file.relative_to(out).as_posix()}\n" for file in files))


def clear(out: Path, bundles: Sequence[Path]) -> None:
    """An earlier package goes whole, so that none of its models is left in this one."""
    for folder in (out / name for name in ("app", "models", "final")):
        if folder.exists():
            if not (out / CHECKSUMS).is_file() or any(
                root.resolve().is_relative_to(folder.resolve()) for root in bundles
            ):
                raise UserError(f"{folder} would be overwritten; choose another --out")
            shutil.rmtree(folder)


def image_commands(out: Path, tag: str) -> list[list[str]]:
    if (parts := TAG.fullmatch(tag)) is None:
        raise UserError(f"--tag {tag}: write NAME:VERSION in lower case, such as melapath:1.0")
    package = [str(Path(sys.executable).with_name("monai-deploy")), "package", str(out / "app")]
    package += ["--config", str(out / "app/app.yaml"), "--models", str(out / "models"), "--tag", tag]
    package += ["--platform", "x86_64", "--uid", "1000", "--gid", "1000"]
    # The packager adds the platform to the name that it is given.
    built = f"{parts['name']}-x64-workstation-dgpu-linux-amd64:{parts['version']}"
    return [package, ["docker", "build", "--build-arg", f"BASE={built}", "--tag", tag, str(out / "final")]]


def has_docker_engine() -> bool:
    try:
        return subprocess.run(["docker", "info"], capture_output=True, timeout=30, check=False).returncode == 0
    except (FileNotFoundError, subprocess.TimeoutExpired):
        return False


def package(bundles: Sequence[Path], out: Path, tag: str, build: bool) -> None:
    commands = image_commands(out.absolute(), tag)
    with claim(out):
        stage(bundles, out)
    say(f"The app runs as: python {shlex.quote(str(out / 'app'))} -i IN -o OUT -m {shlex.quote(str(out / 'models'))}")
    if not build or not has_docker_engine():
        say(f"No image was built{', since no Docker engine answers' * build}. With Docker and the internet, run:")
        say("\n".join(f"  {shlex.join(command)}" for command in commands))
        return
    for command in commands:
        if subprocess.run(command, check=False).returncode:
            raise UserError(f"the image was not built; mend the cause above, and run again: {shlex.join(command)}")
    say(f"Built {tag}. To carry it to a server: docker save {tag} -o melapath.tar")
