"""A stage's state after each epoch, so that a killed run can go on."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Events
from monai.engines import Workflow

from monai_apps.inference import ranks
from monai_apps.ownership import replacing
from monai_apps.progress import say


def save_tensors(state: Mapping[str, Any], path: Path) -> None:
    if ranks.is_writer():
        # Through memory, since torch would hide a full disk behind an error of its own.
        buffer = io.BytesIO()
        torch.save(state, buffer)
        with replacing(path) as partial:
            partial.write_bytes(buffer.getbuffer())


class Checkpoint:
    """The last handler of a trainer. `parts` have `state_dict` and `load_state_dict`."""

    def __init__(self, path: Path, parts: Mapping[str, Any]) -> None:
        self.path = path
        self.parts = parts

    def attach(self, engine: Workflow) -> None:
        engine.add_event_handler(Events.STARTED, self.load)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self.save)

    def all_parts(self, engine: Workflow) -> dict[str, Any]:
        return {**self.parts, **({"scaler": engine.scaler} if engine.scaler else {})}

    def save(self, engine: Workflow) -> None:
        state = {name: part.state_dict() for name, part in self.all_parts(engine).items()}
        position = (engine.state.epoch, engine.state.iteration, bool(engine.should_terminate))
        save_tensors({"parts": state, "position": position}, self.path)

    def load(self, engine: Workflow) -> None:
        if not self.path.is_file():
            return
        saved = torch.load(self.path, map_location="cpu", weights_only=True)
        for name, part in self.all_parts(engine).items():
            if name in saved["parts"]:
                part.load_state_dict(saved["parts"][name])
        engine.state.epoch, engine.state.iteration, stopped = saved["position"]
        say(f"Resuming after epoch {engine.state.epoch}")
        if stopped:
            engine.terminate()
