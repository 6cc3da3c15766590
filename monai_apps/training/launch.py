"""`melapath train`: start a bundle's training from Python."""

import logging
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from monai.bundle import ConfigParser, run

from monai_apps.base.errors import UserError, unwrapped
from monai_apps.bundle.config import Config, is_text
from monai_apps.bundle.handover import Request, class_names, literal
from monai_apps.bundle.loading import expanded
from monai_apps.bundle.overlays import config_files
from monai_apps.training.settings import Settings, refuse_unused


def as_overrides(settings: Mapping[str, Any]) -> dict[str, Any]:
    """MONAI would drop a None, and rewrite a # in a text."""
    texts = {key: str(value) for key, value in settings.items() if is_text(key) and isinstance(value, str | Path)}
    exact = {key: class_names(text) if key == "classes" else literal(text) for key, text in texts.items()}
    return {key: "$None" if value is None else value for key, value in settings.items()} | exact


def merged_config(bundle: str, overlays: Sequence[str], settings: Mapping[str, Any]) -> Config:
    try:
        parser = ConfigParser(ConfigParser.load_config_files(config_files(bundle, overlays)))
        parser.update(as_overrides(settings))
        return expanded(parser.get())
    except (KeyError, ValueError, IndexError, AttributeError, yaml.YAMLError) as error:
        cause = " ".join(str(error).split())
        raise UserError(f"an overlay or a key does not fit the train.yaml of {bundle} ({cause}); correct it") from error


def settings_of(bundle: str, overlays: Sequence[str], settings: Mapping[str, Any]) -> Settings:
    """For the driver itself. A key among `settings` that would have no effect is refused."""
    request = Request(merged_config(bundle, overlays, settings), Path(config_files(bundle, [])[0]).parent, {})
    whole = Settings.of(request)
    refuse_unused(whole.config, (key for key in settings if settings[key] is not None))
    return whole


def train(bundle: str, overlays: Sequence[str], settings: Mapping[str, Any]) -> None:
    """What `python -m monai.bundle run training` does, without another ten seconds of imports."""
    settings_of(bundle, overlays, settings)
    logging.getLogger("monai.bundle.workflows").setLevel(logging.ERROR)
    with warnings.catch_warnings(), unwrapped():
        # MONAI warns that a config can run code; these are the package's own, or the user's.
        warnings.filterwarnings("ignore", "parsing config_file")
        run("training", config_file=config_files(bundle, overlays), **as_overrides(settings))
