"""A synthetic cohort: slides from two scanners, outlines in two formats, and a manifest."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import shapely
import tifffile
from PIL import Image

from monai_apps.base.parallel import map_ahead
from monai_apps.base.progress import track
from monai_apps.output.files import write_csv, write_text
from monai_apps.output.ownership import replacing
from monai_apps.slides.reader import SYNTHETIC_MARK
from monai_apps.synthetic.section import Appearance, Section
from monai_apps.tasks.catalog import BAP1, BRAF

DEMO_PATIENTS = {"train": 16, "val": 8, "test": 12}
DEMO_SIZE_UM = (2560, 1920)
PYRAMID_DOWNSAMPLES = (1, 4, 16)
TIFF_TILE_PX = 256
JPEG_QUALITY = 80


@dataclass(frozen=True)
class Scanner:
    """An imagined scanner, with the formats in which its site keeps slides and outlines."""

    name: str
    slide_suffix: str
    outline_suffix: str
    mpp: float
    tint: tuple[float, float, float]


SCANNERS = (
    Scanner("scanner A", slide_suffix=".svs", outline_suffix=".xml", mpp=0.5, tint=(1, 1, 1)),
    Scanner("scanner B", slide_suffix=".tif", outline_suffix=".geojson", mpp=0.43, tint=(0.9, 1.05, 1.12)),
)


def generate_cohort(
    folder: Path,
    patients: Mapping[str, int] = DEMO_PATIENTS,
    size_um: tuple[float, float] = DEMO_SIZE_UM,
    *,
    signal: bool = True,
    misleading_share: float = 0,
    seed: int = 0,
) -> Path:
    """Write one slide for each patient, and return the manifest. `patients` gives their number in each split.

    BRAF mutants get larger, rounder tumour nuclei, and BAP1 loss more crowded ones. Without `signal`, patients differ
    in the same ways, but by lot.
    """
    splits = [split for split, count in patients.items() for _ in range(count)]

    def write_patient(number: int) -> dict[str, str]:
        """Write a patient's slide and outline, and return their row of the manifest."""
        random = np.random.default_rng([seed, number])
        # Any eight patients in a row hold every combination of the two labels and the scanner.
        braf_class = number % 2
        bap1_class = number // 2 % 2
        scanner = SCANNERS[number.bit_count() % 2]
        large, crowded = (braf_class, bap1_class) if signal else random.integers(2, size=2)
        appearance = Appearance(
            large_round_nuclei=bool(large),
            crowded_nuclei=bool(crowded),
            misleading_share=misleading_share,
            haematoxylin=random.uniform(0.85, 1.2),
            eosin=random.uniform(0.8, 1.25),
            melanin=random.random() ** 2,
            tint=scanner.tint,
        )
        section = Section(size_um, scanner.mpp, appearance, random)
        slide = f"slides/synthetic-{number:03d}{scanner.slide_suffix}"
        annotation = f"outlines/synthetic-{number:03d}{scanner.outline_suffix}"
        write_slide(folder / slide, section.render(), scanner.mpp)
        write_outline(folder / annotation, shapely.transform(section.tumor, lambda points: points / scanner.mpp))
        return {
            "slide": slide,
            "patient": f"P{number:03d}",
            "annotation": annotation,
            "split": splits[number],
            "site": scanner.name,
            "bap1": BAP1.classes[bap1_class],
            "braf": BRAF.classes[braf_class],
        }

    rows = track(map_ahead(write_patient, range(len(splits))), len(splits), "Drawing slides")
    manifest = folder / "cohort.csv"
    write_csv(manifest, pd.DataFrame(list(rows)))
    return manifest


def aperio_description(width: int, height: int, mpp: float) -> str:
    """Return the TIFF description of an Aperio slide, which states its scale, and here also that it is synthetic."""
    return f"Aperio Image Library\n{width}x{height}|MPP = {mpp}|Title = {SYNTHETIC_MARK}"


def write_slide(path: Path, image: Image.Image, mpp: float) -> None:
    """Write a pyramid: as Aperio does if the name ends in .svs, and otherwise as a plain TIFF with resolution tags."""
    is_aperio = path.suffix == ".svs"
    description = aperio_description(image.width, image.height, mpp) if is_aperio else SYNTHETIC_MARK
    with replacing(path) as partial, tifffile.TiffWriter(partial) as tiff:
        for downsample in PYRAMID_DOWNSAMPLES:
            pixels_per_cm = 1e4 / mpp / downsample
            is_marked_as_reduced = downsample > 1 and not is_aperio
            tiff.write(
                np.asarray(image.reduce(downsample)),
                tile=(TIFF_TILE_PX, TIFF_TILE_PX),
                compression="jpeg",
                compressionargs={"level": JPEG_QUALITY},
                description=description,
                resolution=(pixels_per_cm, pixels_per_cm),
                resolutionunit="CENTIMETER",
                subfiletype=int(is_marked_as_reduced),
                metadata=None,
            )


def write_outline(path: Path, tumor: shapely.Polygon) -> None:
    """Write a tumour's outline: as ImageScope does if the name ends in .xml, and otherwise as QuPath does."""
    if path.suffix == ".xml":
        vertices = "".join(f'<Vertex X="{x:.1f}" Y="{y:.1f}"/>' for x, y in tumor.exterior.coords)
        region = f'<Regions><Region Type="0"><Vertices>{vertices}</Vertices></Region></Regions>'
        write_text(path, f'<Annotations><Annotation Id="1" Name="tumor">{region}</Annotation></Annotations>\n')
    else:
        properties = {"objectType": "annotation", "classification": {"name": "Tumor"}}
        write_text(path, json.dumps({"type": "Feature", "geometry": tumor.__geo_interface__, "properties": properties}))
