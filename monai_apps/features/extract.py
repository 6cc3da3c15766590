"""`melapath features`: every tile of tissue through a frozen encoder, into files that other tools read too."""

import glob
import json
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd

from monai_apps.base.digests import digest
from monai_apps.base.errors import NoCall, SlideError, UserError, remarks
from monai_apps.base.progress import say, track
from monai_apps.cohort.assemble import relative
from monai_apps.cohort.manifest import FURTHER_FILES, SOURCES, SlideEntry, inputs_of, name_key
from monai_apps.cohort.tables import read_table
from monai_apps.features.files import READING, TEN_X_MPP
from monai_apps.features.imported import ImportedFeatures
from monai_apps.networks.foundation import load_encoder
from monai_apps.output.files import Receipt, unescape, write_csv, write_text
from monai_apps.output.ownership import claim, discard, replacing
from monai_apps.runtime.devices import default_device
from monai_apps.runtime.encoder import TileEncoder
from monai_apps.slides.slide import Slide
from monai_apps.tiling.grid import Tiling
from monai_apps.tiling.selection import select_tiles
from monai_apps.transforms.batches import ToUnitRange

LAYOUTS = ("trident", "stamp")
RECORD = ".features.json"
TABLES = ("cohort.csv", "embeddings.csv", "slides.csv")


@dataclass
class Extractor:
    backbone: str
    pretrained: str | None
    tiling: Tiling
    layout: str
    out: Path

    def run(self, entries: Sequence[SlideEntry]) -> int:
        """Returns the exit status. The folder's tables keep the slides of earlier runs."""
        if self.layout not in LAYOUTS:
            raise UserError(f"--layout {self.layout}: give {' or '.join(LAYOUTS)}")
        files = [glob.escape(f"{entry.slide_id}.h5") for entry in entries]
        with claim(self.out, [*TABLES, RECORD, *files], inputs_of(entries)):
            network = load_encoder(self.backbone, self.tiling.tile_px, self.pretrained or True)
            self.kind = ImportedFeatures.of(network, self.backbone, self.tiling)
            self.encoder = TileEncoder(network, self.tiling, default_device(), ToUnitRange())
            self.settings = digest(READING, self.kind.checksum, asdict(self.tiling), self.layout)
            self.refuse_mixture(entries)
            write_text(self.out / RECORD, json.dumps(self.settings))
            results = [self.extract(entry) for entry in track(entries, len(entries), "Encoding")]
            self.write_tables(entries, results)
        counts = ", ".join(f"{n} {status}" for status, n in Counter(own["status"] for own in results).items())
        print(f"{counts}; {self.kind}: {self.out / TABLES[0]}")
        return int(any(own["status"] == SlideError.status for own in results))

    def refuse_mixture(self, entries: Sequence[SlideEntry]) -> None:
        record = self.out / RECORD
        if record.is_file() and json.loads(record.read_bytes()) != self.settings and any(self.out.glob("[!.]*.h5")):
            raise UserError(f"{self.out}: holds features made with other settings; choose another --out")
        for entry in entries:
            earlier = self.receipt(entry).read(None) or {}
            patients = {name_key(patient) for patient in (entry.patient, earlier.get("patient", "")) if patient}
            if len(patients) > 1 and entry.scan not in (None, earlier["scan"]):
                raise UserError(
                    f"{entry.where}: {self.out / entry.slide_id}.h5 is of another slide, of patient "
                    f"'{earlier['patient']}'; give this one another slide_id"
                )

    def receipt(self, entry: SlideEntry) -> Receipt:
        return Receipt(self.out / f".{entry.slide_id}.json")

    def extract(self, entry: SlideEntry) -> dict[str, Any]:
        path, receipt, inputs = (
            self.out / f"{entry.slide_id}.h5",
            self.receipt(entry),
            digest(entry.fingerprint(), self.settings),
        )
        if result := receipt.read(inputs):
            return result
        if not os.path.exists(entry.slide) and (result := receipt.read(None)):  # noqa: PTH110 (never raises)
            say(f"{entry.slide_id}: {entry.slide} is no longer there; its features stay")
            return result
        discard([receipt.path, path])
        try:
            tiles = select_tiles(survey := entry.survey(), self.tiling, [])
            bag = self.encoder.encode(tiles)
            if not len(bag.cells):
                raise NoCall("no whole tile of tissue")
            if not bag.features.isfinite().all():
                raise SlideError("the encoder gives NaN or infinite features; choose another --backbone")
        except (SlideError, NoCall) as error:
            say(f"{entry.slide_id}: {error.status}: {error}")
            return {"status": error.status, "reason": str(error), "tiles": 0}
        features = bag.features[:, 0].numpy()
        self.write_file(path, features, tiles.grid.boxes(bag.cells), survey.slide, entry.slide_id)
        result = {"status": "ok", "reason": remarks(bag.remark, survey.slide.remark), "tiles": len(features)}
        result |= {"embedding": features.mean(0, float).round(6).tolist(), "patient": entry.patient, "scan": entry.scan}
        receipt.write(inputs, result, [path])
        return result

    def write_file(self, path: Path, features: np.ndarray, boxes: np.ndarray, slide: Slide, name: str) -> None:
        """STAMP counts in microns and TRIDENT in pixels, under the same name, so one file cannot serve both."""
        tile_um, tile_px = float(self.tiling.tile_um), self.tiling.tile_px
        with replacing(path) as partial, h5py.File(partial, "w") as file:
            own = file.create_dataset("feats" if self.layout == "stamp" else "features", data=features)
            own.attrs.update(name=name, encoder=self.kind.encoder, melapath_checksum=self.kind.checksum)
            own.attrs.update(melapath_synthetic=slide.synthetic)
            if self.layout == "stamp":
                file["coords"] = boxes[:, :2] * slide.mpp
                file.attrs.update(extractor=self.kind.encoder, unit="um", tile_size_um=tile_um, tile_size_px=tile_px)
                file.attrs.update(feat_type="tile")
                return
            file["coords"] = boxes[:, :2].round().astype(np.int64)
            file["coords"].attrs.update(
                name=name,
                patch_size=tile_px,
                patch_size_level0=round(tile_um / slide.mpp),
                level0_magnification=10 * TEN_X_MPP / slide.mpp,
                target_magnification=10 * TEN_X_MPP * tile_px / tile_um,
                overlap=0,
                level0_width=slide.width,
                level0_height=slide.height,
            )

    def write_tables(self, entries: Sequence[SlideEntry], results: Sequence[dict[str, Any]]) -> None:
        """A slide with no features stays in the manifest, so that a study counts it."""
        manifests = {entry.manifest for entry in entries if entry.manifest}
        given = {path: read_table(path, [], SOURCES).to_dict("index") for path in manifests}
        cohort, embeddings, slides = [], [], []
        for entry, result in zip(entries, results, strict=True):
            names = {"slide_id": entry.slide_id, "patient": entry.patient}
            paths = {name: file for name in ("slide", "annotation", *FURTHER_FILES) if (file := getattr(entry, name))}
            own = names | {name: relative(file, self.out) for name, file in paths.items()}
            own |= {"features": f"{entry.slide_id}.h5" * ("embedding" in result)}
            own |= {"mpp": str(entry.given_mpp)} if entry.given_mpp else {}
            cohort.append(own | (given[entry.manifest][entry.row] if entry.manifest else {}) | own)
            slides.append(names | {key: result[key] for key in ("status", "reason", "tiles")})
            if "embedding" in result:
                embeddings.append(names | {f"feature_{n}": value for n, value in enumerate(result["embedding"])})
        for name, rows in zip(TABLES, (cohort, embeddings, slides), strict=True):
            path, earlier = self.out / name, []
            if path.is_file():
                table = pd.read_csv(path, dtype=str, keep_default_na=False).map(unescape)
                table = table.astype(dict.fromkeys(table.filter(regex=r"^feature_\d+$"), float))
                earlier = table[~table.slide_id.isin([entry.slide_id for entry in entries])].to_dict("records")
            write_csv(path, pd.DataFrame([*earlier, *rows]) if earlier or rows else pd.DataFrame(columns=[*names]))
