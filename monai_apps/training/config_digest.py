"""The digest of a training's config, by which a training or a study knows its own output folder again.

It covers the settings that are used, and the contents of the files, folders and scripts that they name. It does not
cover where those lie, what the run is called, or the machine. The cohort has a digest of its own, so that a column
can be added to the manifest.
"""

import ast
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from monai_apps.base.digests import WHOLE_BYTES, digest, file_digest, file_stamp, sampled_digest
from monai_apps.bundle.config import REFERENCE, Config, is_incidental, texts_in
from monai_apps.bundle.loading import Parts
from monai_apps.bundle.trained import METADATA, read_config, read_trained
from monai_apps.networks.presets import find_preset
from monai_apps.tracking.registry import model_folder
from monai_apps.training.used_keys import used_by
from monai_apps.training.user_code import user_modules

MODEL_KEYS = ("pretrained", "tumornet", "backbone")
"""These name weights, a trained bundle or an encoder's folder, and may do so by a bare name."""
NAME_KEYS = ("_target_", "target", "classes", "title", "tumor_label")
"""These never hold a path."""
OUTPUT_KEY = re.compile(r"(^|_)(out|outputs?|logs?|logdir|logfile|save|cache)($|_)")
"""An argument such as `log_dir` names a place that the training writes to, so its contents shape nothing."""
QUOTED_TEXT = re.compile(r"'[^'\n]*'" r'|"[^"\n]*"')


def config_digest(config: Config, recipe_root: Path) -> str:
    """Return the digest of a training's config. A user's `scripts/` lies in `recipe_root`."""
    used = used_by(config)
    settings = {key: value for key, value in used.items() if key in MODEL_KEYS or not is_incidental(key)}
    output_dir = Path(Parts(config)["output_dir"] or ".").resolve()
    named_files = NamedFiles(output_dir, output_ids=set(referenced_by_output_keys(settings)))
    return digest(named_files.replace_paths(settings), script_digests(settings, recipe_root))


@dataclass(frozen=True)
class NamedFiles:
    """Replaces each path in a config by the digest of what lies there."""

    output_dir: Path
    output_ids: set[str]
    """The ids whose values become arguments such as `log_dir`."""

    def replace_paths(self, value: Any, key: str = "") -> Any:
        """Return a copy of the part of a config that stands under `key`."""
        if isinstance(value, dict):
            return {name: self.replace_paths(item, str(name)) for name, item in value.items()}
        if isinstance(value, list):
            return [self.replace_paths(item, key) for item in value]
        if not isinstance(value, str | Path):
            return value
        text = str(value)
        if text.startswith("@") or key in NAME_KEYS or key in self.output_ids or OUTPUT_KEY.search(key):
            return text
        if text.startswith("$"):
            escaped = quoted_text(text.removeprefix("$"))  # A path with a # in it is written as an expression.
            if escaped is None:
                return QUOTED_TEXT.sub(self.replace_quoted_file, text)
            text = escaped
        if key in MODEL_KEYS:
            return model_digest(key, text) or text
        return self.path_digest(text) or text

    def replace_quoted_file(self, quoted: re.Match[str]) -> str:
        """Replace a file that an expression names. A folder in one is as likely the first half of a longer path."""
        text = quoted_text(quoted[0])
        if text and os.path.isfile(text):  # noqa: PTH113 (pathlib raises on text that is too long for a path)
            return self.path_digest(text) or quoted[0]
        return quoted[0]

    def path_digest(self, text: str) -> str | None:
        """Return the digest of the input that a text names, or None if it names none."""
        path = Path(text)
        # A bare word such as `train` is a setting, even where a folder of that name happens to exist.
        looks_like_a_path = os.sep in text or path.suffix
        if not looks_like_a_path or not os.path.exists(text):  # noqa: PTH110 (as above)
            return None
        if path.is_file():
            return whole_file_digest(path)
        if self.output_dir.is_relative_to(path.resolve()) or Path.cwd().is_relative_to(path.resolve()):
            return None  # The training itself changes this folder.
        return folder_digest(path, sampled_digest)  # It may hold slides.


def model_digest(key: str, name: str) -> str | None:
    """Return the digest of weights, of a trained bundle or of an encoder's folder. A name on a hub gives None."""
    path = model_folder(name)
    if (path / "config.json").is_file():
        encoder = folder_digest(path, whole_file_digest)
        if key == "backbone" and find_preset(name):  # Such a folder is loaded with that preset's settings.
            return digest(encoder, path.name.casefold())
        return encoder
    if key == "backbone":
        return None
    if (path / METADATA).is_file():
        return tumornet_digest(path) if key == "tumornet" else read_trained(path).identity
    return whole_file_digest(path) if path.is_file() else None


def tumornet_digest(root: Path) -> str:
    """Return the digest of a trained TumorNet and of its steps, which a user may have edited since its training."""
    trained = read_trained(root)
    config = read_config(root, trained)
    return digest(trained.identity, config, script_digests(config, root))


def script_digests(config: Config, root: Path) -> dict[str, str]:
    """Return the digest of each module of the user's that a config runs."""
    return {name: file_digest(file) for name, file in user_modules(config, root).items()}


def folder_digest(folder: Path, digest_file: Callable[[Path], str]) -> str:
    """Return the digest of a folder's files and their names. Hidden ones, such as git's, are left out."""
    files = {}
    for file in folder.rglob("*"):
        name = file.relative_to(folder)
        is_hidden = any(part.startswith(".") or part == "__pycache__" for part in name.parts)
        if file.is_file() and not is_hidden:
            files[name.as_posix()] = digest_file(file)
    return digest(files)


def whole_file_digest(file: Path) -> str:
    """Return the digest of every byte of a file. A large one is read once, and not again for each fold of a study."""
    if file.stat().st_size <= WHOLE_BYTES:
        return file_digest(file)
    return cached_file_digest(file, file_stamp(file))


@cache
def cached_file_digest(file: Path, version: object) -> str:
    """Return the digest of a file, which is read again only for another `version`."""
    return file_digest(file)


def quoted_text(code: str) -> str | None:
    """Return the text that a piece of Python spells out, or None if the code is anything else."""
    try:
        value = ast.literal_eval(code)
    except (SyntaxError, ValueError, TypeError):
        return None
    return value if isinstance(value, str) else None


def referenced_by_output_keys(config: Any) -> Iterator[str]:
    """Yield the ids that arguments such as `log_dir` refer to."""
    if isinstance(config, list):
        for value in config:
            yield from referenced_by_output_keys(value)
    elif isinstance(config, dict):
        for key, value in config.items():
            if OUTPUT_KEY.search(str(key)):
                yield from REFERENCE.findall(" ".join(texts_in(value)))
            yield from referenced_by_output_keys(value)
