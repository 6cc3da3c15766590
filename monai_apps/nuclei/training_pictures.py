"""The cohort of the `nuclei` bundle: labelled pictures, split by patient."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import nn

from monai_apps.base.digests import digest, file_digest
from monai_apps.base.errors import NoCall, SlideError, UserError, listed
from monai_apps.base.progress import say, track
from monai_apps.bundle.trained import read_finished, segmenter_folder
from monai_apps.cohort.manifest import SlideEntry, inputs_of, read_manifest, require_patients
from monai_apps.cohort.seen import FITTED_SPLITS, Seen, refuse_copies
from monai_apps.cohort.splits import with_splits
from monai_apps.networks.pretrained import read_weights
from monai_apps.nuclei.labelled import Picture, pictures_of


@dataclass
class LabelledPictures:
    """`pretrained` is True for the shipped segmenter, or names another."""

    manifest: str
    dataset_dir: str
    mpp: float | None
    seed: int
    pretrained: bool | str

    @cached_property
    def donor(self) -> Path | None:
        return segmenter_folder(None if self.pretrained is True else str(self.pretrained)) if self.pretrained else None

    @cached_property
    def entries(self) -> list[SlideEntry]:
        entries = read_manifest(path := Path(self.dataset_dir) / self.manifest, mpp=self.mpp)
        if unlabelled := [entry for entry in entries if not entry.nuclei]:
            say(f"{len(unlabelled)} rows have no nuclei file, and are left out")
        if not (entries := [entry for entry in entries if entry.nuclei]):
            raise UserError(
                f"{path}: no row has a nuclei file; give each picture's label image or outlines in that column"
            )
        require_patients(entries)
        refuse_copies(entries)
        seen = Seen.by([self.donor] if self.donor else [])
        entries = with_splits(entries, self.seed, {entry.patient: "train" for entry in entries if seen.split_of(entry)})
        if leaks := [entry for entry in entries if entry.split != "train" and seen.split_of(entry)]:
            problems = [
                f"{entry.where} is in {entry.split}, and the starting weights were fitted on it" for entry in leaks
            ]
            raise UserError(f"{path}: {listed(problems)}; move such patients to train")
        if missing := [split for split in FITTED_SPLITS if all(entry.split != split for entry in entries)]:
            raise UserError(f"{path}: no patient is in {missing[0]}; add patients, or give each a split")
        return [entry for entry in entries if entry.split]

    @property
    def inputs(self) -> list[Path]:
        return inputs_of(self.entries)

    @cached_property
    def pictures(self) -> list[Picture]:
        pictures, problems = [], []
        for entry in track(self.entries, len(self.entries), "Reading the labels"):
            try:
                pictures += pictures_of(entry)
            except (SlideError, NoCall) as error:
                problems.append(f"{entry.where}: {error}")
        if problems:
            raise UserError(f"{self.entries[0].manifest}: {listed(problems)}")
        for remark in dict.fromkeys(picture.remark for picture in pictures if picture.remark):
            say(remark)
        return pictures

    @cached_property
    def digest(self) -> str:
        _ = self.pictures
        rows = [
            (one.patient, one.split, one.scan, one.given_mpp, file_digest(Path(str(one.nuclei))))
            for one in self.entries
        ]
        return digest(sorted(map(str, rows)), self.donor and read_finished(self.donor).identity)

    @property
    def splits(self) -> pd.DataFrame:
        rows = [(entry.slide_id, entry.patient, entry.split, entry.split in FITTED_SPLITS) for entry in self.entries]
        return pd.DataFrame(rows, columns=["slide_id", "patient", "split", "fitted"])

    def records(self, split: str, at_least: int = 0) -> list[dict[str, Any]]:
        """Repeated up to `at_least`, since each gives one crop in an epoch."""
        records = [
            {
                "image": torch.tensor(one.pixels).permute(2, 0, 1),
                "label": torch.tensor(one.labels, dtype=torch.int32)[None],
            }
            for one in self.pictures
            if one.entry.split == split
        ]
        return records * max(1, -(-at_least // len(records)))

    def with_starting_weights(self, network: nn.Module) -> nn.Module:
        try:
            if self.donor:
                network.load_state_dict(read_weights(self.donor / "models/model.pt"))
        except RuntimeError as error:
            raise UserError(f"{self.donor}: its weights do not fit this network_def; leave that as it was") from error
        return network
