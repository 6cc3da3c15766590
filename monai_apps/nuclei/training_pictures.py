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
from monai_apps.cohort.manifest import Case, inputs_of, read_manifest, require_patients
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
    def cases(self) -> list[Case]:
        cases = read_manifest(path := Path(self.dataset_dir) / self.manifest, mpp=self.mpp)
        if unlabelled := [case for case in cases if not case.nuclei]:
            say(f"{len(unlabelled)} rows have no nuclei file, and are left out")
        if not (cases := [case for case in cases if case.nuclei]):
            raise UserError(
                f"{path}: no row has a nuclei file; give each picture's label image or outlines in that column"
            )
        require_patients(cases)
        refuse_copies(cases)
        seen = Seen.by([self.donor] if self.donor else [])
        cases = with_splits(cases, self.seed, {case.patient: "train" for case in cases if seen.split_of(case)})
        if leaks := [case for case in cases if case.split != "train" and seen.split_of(case)]:
            problems = [
                f"{case.where} is in {case.split}, and the starting weights were fitted on it" for case in leaks
            ]
            raise UserError(f"{path}: {listed(problems)}; move such patients to train")
        if missing := [split for split in FITTED_SPLITS if all(case.split != split for case in cases)]:
            raise UserError(f"{path}: no patient is in {missing[0]}; add patients, or give each a split")
        return [case for case in cases if case.split]

    @property
    def inputs(self) -> list[Path]:
        return inputs_of(self.cases)

    @cached_property
    def pictures(self) -> list[Picture]:
        pictures, problems = [], []
        for case in track(self.cases, len(self.cases), "Reading the labels"):
            try:
                pictures += pictures_of(case)
            except (SlideError, NoCall) as error:
                problems.append(f"{case.where}: {error}")
        if problems:
            raise UserError(f"{self.cases[0].manifest}: {listed(problems)}")
        for remark in dict.fromkeys(picture.remark for picture in pictures if picture.remark):
            say(remark)
        return pictures

    @cached_property
    def digest(self) -> str:
        _ = self.pictures
        rows = [
            (one.patient, one.split, one.scan, one.given_mpp, file_digest(Path(str(one.nuclei)))) for one in self.cases
        ]
        return digest(sorted(map(str, rows)), self.donor and read_finished(self.donor).identity)

    @property
    def splits(self) -> pd.DataFrame:
        rows = [(case.slide_id, case.patient, case.split, case.split in FITTED_SPLITS) for case in self.cases]
        return pd.DataFrame(rows, columns=["slide_id", "patient", "split", "fitted"])

    def records(self, split: str, at_least: int = 0) -> list[dict[str, Any]]:
        """Repeated up to `at_least`, since each gives one crop in an epoch."""
        records = [
            {
                "image": torch.tensor(one.pixels).permute(2, 0, 1),
                "label": torch.tensor(one.labels, dtype=torch.int32)[None],
            }
            for one in self.pictures
            if one.case.split == split
        ]
        return records * max(1, -(-at_least // len(records)))

    def with_starting_weights(self, network: nn.Module) -> nn.Module:
        try:
            if self.donor:
                network.load_state_dict(read_weights(self.donor / "models/model.pt"))
        except RuntimeError as error:
            raise UserError(f"{self.donor}: its weights do not fit this network_def; leave that as it was") from error
        return network
