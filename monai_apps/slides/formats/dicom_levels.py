"""The levels and focal planes of a DICOM series. This code runs in the helpers of `isolation`."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from PIL import Image

from monai_apps.base.errors import SlideError
from monai_apps.slides.formats.decoders import CorruptPixels, mosaic, to_rgb
from monai_apps.slides.formats.dicom import files_of_series
from monai_apps.slides.formats.header import Header, Level, Size, StatedScale, level_of

CODING_STYLE = b"\xff\x52"


@dataclass(frozen=True)
class Instance:
    path: Path
    tags: pydicom.Dataset

    @property
    def size(self) -> Size:
        return self.tags.TotalPixelMatrixColumns, self.tags.TotalPixelMatrixRows

    @property
    def spacing(self) -> tuple[float, float] | None:
        """In µm, as (x, y). DICOM gives the rows' first."""
        try:
            down, across = self.tags.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].PixelSpacing
        except (AttributeError, IndexError, TypeError):
            return None
        return (1000 * float(across), 1000 * float(down)) if across and down else None

    @property
    def depth(self) -> int:
        return int(self.tags.get("TotalPixelMatrixFocalPlanes") or 1)

    @property
    def height_on_slide(self) -> float:
        origin = (self.tags.get("TotalPixelMatrixOriginSequence") or [pydicom.Dataset()])[0]
        return float(origin.get("ZOffsetInSlideCoordinateSystem") or 0)

    @cached_property
    def keeps_ycbcr(self) -> bool:
        """Converters mark Aperio's YCbCr as YBR_ICT, though no transform is in the stream for a decoder to undo."""
        if self.tags.PhotometricInterpretation != "YBR_ICT":
            return False
        with self.path.open("rb") as file:
            pydicom.dcmread(file, stop_before_pixels=True)
            file.seek(12, 1)  # The tag and length of the pixel data.
            pydicom.encaps.parse_basic_offsets(file)
            stream = next(pydicom.encaps.generate_fragments(file))
        return stream[stream.index(CODING_STYLE, stream.index(b"\xff\x4f\xff\x51") + 51) + 8] == 0

    @cached_property
    def reader(self) -> Any:
        from highdicom.io import ImageFileReader  # It takes a second to import.

        return ImageFileReader(self.path).__enter__()

    @cached_property
    def frames(self) -> dict[tuple[int, int, int], int]:
        """Each frame's number, by its plane, row and column."""
        tags = self.tags
        if tags.get("DimensionOrganizationType") == "TILED_FULL":
            shape = (self.depth, -(-self.size[1] // tags.Rows), -(-self.size[0] // tags.Columns))
            return {(plane, row, col): number for number, (plane, row, col) in enumerate(np.ndindex(shape))}
        places = [frame.PlanePositionSlideSequence[0] for frame in tags.PerFrameFunctionalGroupsSequence]
        heights = [float(place.get("ZOffsetInSlideCoordinateSystem") or 0) * (self.depth > 1) for place in places]
        planes = np.unique(heights, return_inverse=True)[1].tolist()
        rows = [(place.RowPositionInTotalImagePixelMatrix - 1) // tags.Rows for place in places]
        cols = [(place.ColumnPositionInTotalImagePixelMatrix - 1) // tags.Columns for place in places]
        return {key: number for number, key in enumerate(zip(planes, rows, cols, strict=True))}

    def frame(self, plane: int, col: int, row: int) -> np.ndarray | None:
        if (number := self.frames.get((plane, row, col))) is None:
            return None
        reader = self.reader
        try:
            pixels = reader.read_frame(number, correct_color=False)
        except (OSError, RuntimeError, ValueError) as error:
            raise CorruptPixels(str(error)) from error
        if self.keeps_ycbcr:
            return np.asarray(Image.frombytes("YCbCr", pixels.shape[1::-1], pixels.tobytes()).convert("RGB"))
        return to_rgb(np.atleast_3d(pixels))


class DicomDecoder:
    """For what OpenSlide refuses or misreads: focal planes, levels padded to one size, and mislabelled YCbCr."""

    def __init__(self, path: Path) -> None:
        with pydicom.config.disable_value_validation():
            files = [Instance(file, pydicom.dcmread(file, stop_before_pixels=True)) for file in files_of_series(path)]
        once = {file.tags.get("SOPInstanceUID"): file for file in files if "VOLUME" in file.tags.get("ImageType", ())}
        self.instances = sorted(once.values(), key=lambda one: (one.spacing or (0, 0), one.height_on_slide))
        self.rasters = [(instance, plane) for instance in self.instances for plane in range(instance.depth)]

    @property
    def is_needed(self) -> bool:
        instances = self.instances
        if not instances or any("ConcatenationUID" in one.tags or not one.spacing for one in instances):
            return False
        return len({one.size for one in instances}) < len(self.rasters) or any(one.keeps_ycbcr for one in instances)

    def spacing_ratio(self, size: Size, full: Size) -> float | None:
        spacings = {instance.size: instance.spacing for instance in self.instances}
        own, finest = spacings.get(size), spacings.get(full)
        return own[0] / finest[0] if own and finest and own[0] > finest[0] else None

    def read(self, level: int, x: int, y: int, width: int, height: int) -> np.ndarray:
        instance, plane = self.rasters[level]
        size = (instance.tags.Columns, instance.tags.Rows)
        return mosaic(lambda col, row: instance.frame(plane, col, row), size, x, y, width, height)

    def header(self) -> Header:
        full, levels = self.instances[0], defaultdict[object, list[Level]](list)
        assert full.spacing
        if full.tags.BitsAllocated != 8:
            raise SlideError(f"its samples have {full.tags.BitsAllocated} bits", "export it as 8-bit RGB")
        for number, (instance, _) in enumerate(self.rasters):
            assert instance.spacing
            ratio = instance.spacing[0] / full.spacing[0]
            levels[instance.spacing].append(level_of(number, instance.size, full.size, ratio))
        finest = [instance for instance in self.instances if instance.spacing == full.spacing]
        if len({one.height_on_slide for one in finest}) < len(finest) or len({one.size for one in finest}) > 1:
            raise SlideError(
                f"its series holds {len(finest)} full-size images", "export each scan as a series of its own"
            )
        depth = len(levels[full.spacing])
        planes = [[own[plane if len(own) == depth else 0] for own in levels.values()] for plane in range(depth)]
        return Header(
            decoder="pydicom", planes=tuple(map(tuple, planes)), scale=StatedScale(*full.spacing), vendor="dicom"
        )
