"""The cohort on which the `nuclei` bundle trains: labelled pictures, split by patient."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pandas as pd
import torch
from torch import nn

from monai_apps.base.digests import digest, file_digest
from monai_apps.base.errors import NoCall, Problem, SlideError, UserError, listed
from monai_apps.base.progress import say, track
from monai_apps.bundle.trained import read_finished, segmenter_folder
from monai_apps.cohort.entry import SlideEntry, inputs_of
from monai_apps.cohort.identity import require_patients
from monai_apps.cohort.manifest import read_manifest
from monai_apps.cohort.seen import FITTED_SPLITS, Seen, refuse_copies
from monai_apps.cohort.splits import with_splits
from monai_apps.networks.pretrained import read_weights
from monai_apps.nuclei.labelled_pictures import LabelledPicture, read_labelled_pictures


@dataclass
class LabelledPictures:
    """The `pictures` of the bundle's train.yaml. Nothing is read until it is asked for."""

    manifest: str
    dataset_dir: str
    mpp: float | None
    seed: int
    pretrained: bool | str
    """True to start from the shipped segmenter's weights, or the name of another trained segmenter."""

    @cached_property
    def pretrained_bundle(self) -> Path | None:
        """The folder of the trained segmenter that gives the starting weights, if there is one."""
        if not self.pretrained:
            return None
        return segmenter_folder(None if self.pretrained is True else str(self.pretrained))

    @cached_property
    def entries(self) -> list[SlideEntry]:
        """The manifest's rows that have a nuclei file, each with its split."""
        path = Path(self.dataset_dir) / self.manifest
        rows = read_manifest(path, mpp=self.mpp)
        entries = [entry for entry in rows if entry.nuclei]
        if len(entries) < len(rows):
            say(f"{len(rows) - len(entries)} rows have no nuclei file, and are left out")
        if not entries:
            remedy = "give each picture's label image or outlines in that column"
            raise UserError("no row has a nuclei file", remedy, path)
        require_patients(entries)
        refuse_copies(entries)
        return self.assign_splits(entries, path)

    def assign_splits(self, entries: list[SlideEntry], manifest: Path) -> list[SlideEntry]:
        """Split the patients. Those on whom the starting weights were fitted must be in `train`."""
        seen = Seen.read([self.pretrained_bundle] if self.pretrained_bundle else [])
        fixed_splits = {entry.patient: "train" for entry in entries if seen.split_of(entry)}
        entries = with_splits(entries, self.seed, fixed_splits)
        leaks = [
            f"{entry.where} is in {entry.split}, and the starting weights were fitted on it"
            for entry in entries
            if entry.split != "train" and seen.split_of(entry)
        ]
        if leaks:
            raise UserError(listed(leaks), "move such patients to train", manifest)
        for split in FITTED_SPLITS:
            if not any(entry.split == split for entry in entries):
                raise UserError(f"no patient is in {split}", "add patients, or give each a split", manifest)
        return [entry for entry in entries if entry.split]

    @property
    def inputs(self) -> list[Path]:
        return inputs_of(self.entries)

    @cached_property
    def pictures(self) -> list[LabelledPicture]:
        """The pictures of every row. All rows that cannot be read are named in one error."""
        pictures: list[LabelledPicture] = []
        problems = []
        for entry in track(self.entries, len(self.entries), "Reading the labels"):
            try:
                pictures += read_labelled_pictures(entry)
            except (SlideError, NoCall) as error:
                problems.append(Problem(error.problem.located_cause, error.problem.remedy, entry.where))
        if problems:
            raise UserError(listed(problems), path=str(self.entries[0].manifest))
        for remark in dict.fromkeys(picture.remark for picture in pictures if picture.remark):
            say(remark)
        return pictures

    @cached_property
    def digest(self) -> str:
        """The digest of the pictures, their labels and splits, and the starting weights."""
        _ = self.pictures  # A file that cannot be read gets its message there, before it is hashed here.
        rows = [
            (entry.patient, entry.split, entry.scan, entry.given_mpp, file_digest(Path(str(entry.nuclei))))
            for entry in self.entries
        ]
        starting_weights = read_finished(self.pretrained_bundle).identity if self.pretrained_bundle else None
        return digest(sorted(map(str, rows)), starting_weights)

    @property
    def splits(self) -> pd.DataFrame:
        rows = [(entry.slide_id, entry.patient, entry.split, entry.split in FITTED_SPLITS) for entry in self.entries]
        return pd.DataFrame(rows, columns=["slide_id", "patient", "split", "fitted"])

    def records(self, split: str, at_least: int = 0) -> list[dict[str, torch.Tensor]]:
        """Return a split's pictures for a MONAI dataset, repeated to `at_least`, since each gives one crop an epoch."""
        records = [
            {
                "image": torch.tensor(picture.pixels).permute(2, 0, 1),
                "label": torch.tensor(picture.labels, dtype=torch.int32)[None],
            }
            for picture in self.pictures
            if picture.entry.split == split
        ]
        repeats = max(1, math.ceil(at_least / len(records)))
        return records * repeats

    def with_starting_weights(self, network: nn.Module) -> nn.Module:
        """Load the starting weights into the network, if there are any, and return it."""
        if self.pretrained_bundle:
            try:
                network.load_state_dict(read_weights(self.pretrained_bundle / "models/model.pt"))
            except RuntimeError as error:
                cause = "its weights do not fit this network_def"
                raise UserError(cause, "leave that as it was", self.pretrained_bundle) from error
        return network
