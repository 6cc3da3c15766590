"""`melapath package`: stage the app with its models, and build the image where there is a Docker engine."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Collection, Sequence
from importlib.metadata import version
from pathlib import Path

import yaml

from monai_apps.base.digests import file_digest
from monai_apps.base.errors import UserError
from monai_apps.base.progress import say
from monai_apps.base.version import code_version
from monai_apps.bundle.config import shipped
from monai_apps.bundle.sharing import copy_shareable
from monai_apps.bundle.trained import (
    INFERENCE_CONFIG,
    SEGMENTER_FOLDER,
    TRAINING_CONFIG,
    TUMORNET_FOLDER,
    bundle_parts,
    read_config,
    read_finished,
)
from monai_apps.deploy.requirements import pinned_requirements
from monai_apps.output.files import copy_file, write_text
from monai_apps.output.ownership import claim, discard_matching
from monai_apps.tiling.selection import TISSUE

PACKAGE = Path(__file__).parents[1]
STAGED = PACKAGE / "deploy/staged"
NOT_NEEDED = ("staged", "bundles", "models", "mlflow", "training", "study", "demo", "explain", "viewer", "cli")
CHECKSUMS = "SHA256SUMS"
PACKAGE_FILES = ("app/**", "models/**", "final/**", CHECKSUMS)
TAG = re.compile(r"(?P<name>([a-z0-9.-]+:\d+/)?[a-z0-9]+([._/-][a-z0-9]+)*):(?P<version>\w[\w.-]*)", re.ASCII)
USER = "holoscan"
# The packager installs into its user's home, and its COPY keeps the modes that files had here.
FINAL_LAYER = f"""ARG BASE
FROM ${{BASE}}
RUN python3 -c pass
USER root
RUN find /home/{USER} /opt/holoscan /etc/holoscan /var/holoscan/tools ! -type l \\
    \\( ! -perm -o=r -o -perm -u=x ! -perm -o=x \\) -exec chmod a+rX {{}} +
USER {USER}
ENV PYTHONUSERBASE=/home/{USER}/.local
ENTRYPOINT ["/bin/sh", "/opt/holoscan/app/entrypoint.sh"]
"""
UMASK = 0o022


def stage(bundles: Sequence[Path], out: Path) -> None:
    trained = {root: read_finished(root) for root in bundles}
    if len({one.model.casefold() for one in trained.values()}) < len(bundles):
        raise UserError("two models of one kind would write the same files; package them separately")
    configs = [read_config(root, one) for root, one in trained.items()]
    for (root, one), config in zip(trained.items(), configs, strict=True):
        if one.tile_px is None:
            raise UserError(
                f"{root} takes features, and a hospital has slides; train it again with --set backbone=NAME, "
                "the encoder that made them"
            )
        finds_tumor = one.has_tumornet or any(other.task.outlined for other in trained.values())
        if not finds_tumor and config.get("region") != TISSUE:
            raise UserError(f"{root} holds no TumorNet, and a hospital's slides have no outlines; add one with --model")
    needs_transformers = any("config" in json.loads(one["network_def"].get("description", "{}")) for one in configs)
    requirements = pinned_requirements({"deploy", "foundation"} if needs_transformers else {"deploy"})
    with claim(out, PACKAGE_FILES, bundle_parts(bundles)):
        # An earlier package goes whole, so that none of its models is left in this one.
        discard_matching(out, [pattern.replace("**", "**/*") for pattern in PACKAGE_FILES])
        write_app(out / "app", requirements)
        records = [
            f"{folder}{name}"
            for folder in ("", f"{TUMORNET_FOLDER}/", f"{SEGMENTER_FOLDER}/")
            for name in (TRAINING_CONFIG, "docs/train.yaml")
        ]
        for root, one in trained.items():
            copy_shareable(root, out / "models" / one.model, leave_out=tuple(records))
        write_text(out / "final/Dockerfile", FINAL_LAYER)
        files = [file.relative_to(out) for folder in ("app", "models") for file in files_in(out / folder)]
        write_text(out / CHECKSUMS, "".join(f"{file_digest(out / file)}  {file.as_posix()}\n" for file in files))


def files_in(folder: Path, without: Collection[str] = ()) -> list[Path]:
    files = [file for file in sorted(folder.rglob("[!.]*")) if file.is_file()]
    return [file for file in files if {"__pycache__", *without}.isdisjoint(file.relative_to(folder).parts)]


def write_app(app: Path, requirements: list[str]) -> None:
    for file in files_in(STAGED):
        copy_file(file, app / file.name)
        shutil.copymode(file, app / file.name)
    for file in files_in(PACKAGE, NOT_NEEDED):
        copy_file(file, app / file.relative_to(PACKAGE.parent))
    for file in shipped("bundles").glob(f"*/{INFERENCE_CONFIG}"):  # An older bundle is opened with today's steps.
        copy_file(file, app / PACKAGE.name / file.relative_to(shipped("bundles").parent))
    settings = yaml.safe_load((STAGED / "app.yaml").read_bytes())
    settings["application"]["version"] = version("melapath")
    write_text(app / "app.yaml", yaml.safe_dump(settings))
    write_text(app / "requirements.txt", "\n".join(requirements) + "\n")
    # So that the app knows its version without being installed.
    metadata = f"Metadata-Version: 2.1\nName: melapath\nVersion: {code_version()}\n"
    write_text(app / "melapath.dist-info/METADATA", metadata)


def image_commands(out: Path, tag: str) -> list[list[str]]:
    if (parts := TAG.fullmatch(tag)) is None:
        raise UserError(f"--tag {tag}: write NAME:VERSION in lower case, such as melapath:1.0")
    # The packager adds the platform to the name that it is given, and would rewrite a slash.
    name, number = re.sub("[/:]", "-", parts["name"]), parts["version"]
    built = f"{name}-x64-workstation-dgpu-linux-amd64:{number}"
    package = [str(Path(sys.executable).with_name("monai-deploy")), "package", str(out / "app")]
    package += ["--config", str(out / "app/app.yaml"), "--models", str(out / "models"), "--tag", f"{name}:{number}"]
    package += ["--platform", "x86_64", "--username", USER, "--uid", "1000", "--gid", "1000"]
    package += ["--source", str(out / "app/artifacts.json")]  # Or it downloads that from its makers' main branch.
    return [package, ["docker", "build", "--build-arg", f"BASE={built}", "--tag", tag, str(out / "final")]]


def has_docker_engine() -> bool:
    try:
        return subprocess.run(["docker", "info"], capture_output=True, timeout=30, check=False).returncode == 0
    except (FileNotFoundError, subprocess.TimeoutExpired):
        return False


def package(bundles: Sequence[Path], out: Path, tag: str, build: bool) -> None:
    commands = image_commands(out.absolute(), tag)
    stage(bundles, out)
    say(f"The app runs as: python {shlex.quote(str(out / 'app'))} -i IN -o OUT -m {shlex.quote(str(out / 'models'))}")
    if not build or not has_docker_engine():
        say(f"No image was built{', since no Docker engine answers' * build}. With Docker and the internet, run:")
        say("\n".join([f"  umask {UMASK:03o}", *(f"  {shlex.join(command)}" for command in commands)]))
        return
    for command in commands:
        if subprocess.run(command, check=False, umask=UMASK).returncode:
            raise UserError(f"the image was not built; mend the cause above, and run again: {shlex.join(command)}")
    say(f"Built {tag}. To carry it to a server: docker save {tag} -o melapath.tar")
