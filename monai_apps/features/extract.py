"""`melapath features`: every tile of tissue through a frozen encoder, into files that other tools read too."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from monai_apps.base.digests import digest
from monai_apps.base.errors import NoCall, SlideError, Status, UserError, remarks
from monai_apps.base.progress import say, track
from monai_apps.cohort.entry import SlideEntry, inputs_of
from monai_apps.features.files import READER_VERSION
from monai_apps.features.folder import COHORT_TABLE, Extraction, FeatureFolder
from monai_apps.features.imported import ImportedFeatures
from monai_apps.features.layouts import LAYOUTS, SlideFeatures, write_features
from monai_apps.networks.foundation import load_encoder
from monai_apps.output.ownership import claim, discard
from monai_apps.runtime.devices import default_device
from monai_apps.runtime.encoder import TileEncoder
from monai_apps.tiling.grid import Tiling
from monai_apps.tiling.selection import select_tiles
from monai_apps.transforms.batches import ToUnitRange


class Extractor:
    """One run of the command. The arguments are its options."""

    def __init__(self, backbone: str, pretrained: str | None, tiling: Tiling, layout: str, out: Path) -> None:
        if layout not in LAYOUTS:
            raise UserError(f"--layout {layout}: give {' or '.join(LAYOUTS)}")
        self.backbone = backbone
        self.pretrained = pretrained
        self.tiling = tiling
        self.layout = layout
        self.folder = FeatureFolder(out)

    def run(self, entries: Sequence[SlideEntry]) -> int:
        """Encode the slides that are not yet up to date, write the tables, and return the exit status."""
        with claim(self.folder.root, self.folder.patterns_written(entries), inputs_of(entries)):
            self.start_encoder()
            self.folder.refuse_other_settings(self.settings_digest)
            for entry in entries:
                self.folder.refuse_taken_id(entry)
            self.folder.write_settings(self.settings_digest)
            extractions = [self.extract(entry) for entry in track(entries, len(entries), "Encoding")]
            self.folder.write_tables(entries, extractions)
        counts = Counter(extraction.status for extraction in extractions)
        summary = ", ".join(f"{count} {status}" for status, count in counts.items())
        print(f"{summary}; {self.feature_kind}: {self.folder.root / COHORT_TABLE}")
        return 1 if Status.FAILED in counts else 0

    def start_encoder(self) -> None:
        """Load the encoder. That is slow, so it waits until the folder has been claimed."""
        network = load_encoder(self.backbone, self.tiling.tile_px, self.pretrained or True)
        self.feature_kind = ImportedFeatures.of(network, self.backbone, self.tiling)
        self.encoder = TileEncoder(network, self.tiling, default_device(), preprocessing=ToUnitRange())
        self.settings_digest = digest(READER_VERSION, network.checksum, asdict(self.tiling), self.layout)

    def extract(self, entry: SlideEntry) -> Extraction:
        """Return a slide's earlier result if it still holds. Otherwise encode the slide, and write its file."""
        inputs = digest(entry.fingerprint(), self.settings_digest)
        if earlier := self.folder.read_extraction(entry, inputs):
            return earlier
        slide_is_gone = not os.path.exists(entry.slide)  # noqa: PTH110 (never raises)
        if slide_is_gone and (earlier := self.folder.read_extraction(entry, inputs_digest=None)):
            say(f"{entry.slide_id}: {entry.slide} is no longer there; its features stay")
            return earlier

        path = self.folder.feature_file(entry)
        discard([self.folder.receipt(entry).path, path])
        try:
            contents, reason = self.encode_slide(entry)
        except (SlideError, NoCall) as error:
            say(f"{entry.slide_id}: {error.status}: {error}")
            return Extraction(error.status, reason=str(error))
        write_features(path, contents, self.layout)
        extraction = Extraction(
            Status.OK,
            reason=reason,
            tiles=len(contents.features),
            embedding=contents.features.mean(axis=0, dtype=float).round(6).tolist(),
            patient=entry.patient,
            scan=entry.scan,
        )
        self.folder.write_extraction(entry, inputs, extraction)
        return extraction

    def encode_slide(self, entry: SlideEntry) -> tuple[SlideFeatures, str]:
        """Return the features of all a slide's tissue, and any remarks that came of reading it."""
        survey = entry.survey()
        tiles = select_tiles(survey, self.tiling, [])
        bag = self.encoder.encode(tiles)
        if not len(bag.cells):
            raise NoCall("no whole tile of tissue")
        if not bag.features.isfinite().all():
            raise SlideError("the encoder gives NaN or infinite features", "choose another --backbone")
        contents = SlideFeatures(
            slide_id=entry.slide_id,
            slide=survey.slide,
            tiling=self.tiling,
            encoder_name=self.feature_kind.encoder,
            encoder_checksum=self.feature_kind.checksum,
            features=bag.features[:, 0].numpy(),
            corners=tiles.grid.boxes(bag.cells)[:, :2],
        )
        return contents, remarks(bag.remark, survey.slide.remark)
