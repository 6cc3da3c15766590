"""`melapath package`: stage the app with its models, and build the image where there is a Docker engine."""

import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from monai_apps.base.errors import UserError
from monai_apps.base.progress import say
from monai_apps.deploy.staging import IMAGE_USER, stage

IMAGE_TAG = re.compile(r"(?P<name>([a-z0-9.-]+:\d+/)?[a-z0-9]+([._/-][a-z0-9]+)*):(?P<version>\w[\w.-]*)", re.ASCII)
BUILD_UMASK = 0o022


def package(bundles: Sequence[Path], out: Path, tag: str, build: bool) -> None:
    """Stage the package in `out`. Then build its image, or print the commands that would."""
    commands = image_commands(out.absolute(), tag)
    stage(bundles, out)
    say(f"The app runs as: python {shlex.quote(str(out / 'app'))} -i IN -o OUT -m {shlex.quote(str(out / 'models'))}")
    if not build:
        say_how_to_build("No image was built", commands)
    elif not has_docker_engine():
        say_how_to_build("No image was built, since no Docker engine answers", commands)
    else:
        build_image(commands)
        say(f"Built {tag}. To carry it to a server: docker save {tag} -o melapath.tar")


def image_commands(out: Path, tag: str) -> list[list[str]]:
    """Return the two commands that build the image: MONAI Deploy's packager, and then our final layer on top."""
    parts = IMAGE_TAG.fullmatch(tag)
    if parts is None:
        raise UserError(f"--tag {tag}: write NAME:VERSION in lower case, such as melapath:1.0")
    # The packager adds the platform to the name that it is given, and would rewrite a slash.
    name = re.sub("[/:]", "-", parts["name"])
    version = parts["version"]
    base_image = f"{name}-x64-workstation-dgpu-linux-amd64:{version}"
    packager_options = {
        "--config": out / "app/app.yaml",
        "--models": out / "models",
        "--tag": f"{name}:{version}",
        "--platform": "x86_64",
        "--username": IMAGE_USER,
        "--uid": 1000,
        "--gid": 1000,
        "--source": out / "app/artifacts.json",  # Or it downloads that file from its makers' main branch.
    }
    packager = [str(Path(sys.executable).with_name("monai-deploy")), "package", str(out / "app")]
    for option, value in packager_options.items():
        packager += [option, str(value)]
    final_layer = ["docker", "build", "--build-arg", f"BASE={base_image}", "--tag", tag, str(out / "final")]
    return [packager, final_layer]


def has_docker_engine() -> bool:
    try:
        return subprocess.run(["docker", "info"], capture_output=True, timeout=30, check=False).returncode == 0
    except (FileNotFoundError, subprocess.TimeoutExpired):
        return False


def build_image(commands: list[list[str]]) -> None:
    for command in commands:
        if subprocess.run(command, check=False, umask=BUILD_UMASK).returncode:
            raise UserError("the image was not built", f"mend the cause above, and run again: {shlex.join(command)}")


def say_how_to_build(outcome: str, commands: list[list[str]]) -> None:
    say(f"{outcome}. With Docker and the internet, run:")
    lines = [f"umask {BUILD_UMASK:03o}", *map(shlex.join, commands)]
    say("\n".join(f"  {line}" for line in lines))
