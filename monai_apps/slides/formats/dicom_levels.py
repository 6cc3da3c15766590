"""The levels, focal planes and pixels of a DICOM series, read with pydicom and highdicom."""

import math
import os
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pydicom

from monai_apps.base.errors import SlideError
from monai_apps.slides.formats.decoders import CorruptPixels
from monai_apps.slides.formats.dicom import files_of_series
from monai_apps.slides.formats.header import Header, Level, Size, StatedScale, make_level, pyramids_by_plane
from monai_apps.slides.formats.pixels import assemble_region, convert_to_rgb, to_rgb

if TYPE_CHECKING:
    from highdicom.io import ImageFileReader

# The tag and the length that stand before the pixel data.
PIXEL_DATA_HEADER_BYTES = 12
# A JPEG 2000 stream starts with its size segment. Its coding style says whether the colours were transformed.
JPEG2000_START = b"\xff\x4f\xff\x51"
JPEG2000_START_BYTES = 51
CODING_STYLE_MARKER = b"\xff\x52"
COLOUR_TRANSFORM_OFFSET = 8


@dataclass(frozen=True)
class Instance:
    """One file of a series. It holds one level, with one focal plane or several."""

    path: Path
    tags: pydicom.Dataset

    @property
    def size(self) -> Size:
        return self.tags.TotalPixelMatrixColumns, self.tags.TotalPixelMatrixRows

    @property
    def spacing(self) -> tuple[float, float] | None:
        """The microns per pixel as (x, y). DICOM gives millimetres, and y first."""
        try:
            down, across = self.tags.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].PixelSpacing
        except (AttributeError, IndexError, TypeError):
            return None
        if not (across and down):
            return None
        return 1000 * float(across), 1000 * float(down)

    @property
    def plane_count(self) -> int:
        return int(self.tags.get("TotalPixelMatrixFocalPlanes") or 1)

    @property
    def z_offset(self) -> float:
        origins = self.tags.get("TotalPixelMatrixOriginSequence")
        return read_z_offset(origins[0]) if origins else 0.0

    @cached_property
    def decodes_to_ycbcr(self) -> bool:
        """Whether the frames are still YCbCr after decoding.

        Converters mark Aperio's YCbCr as YBR_ICT, though no transform is in the stream for a decoder to undo.
        """
        if self.tags.PhotometricInterpretation != "YBR_ICT":
            return False
        with self.path.open("rb") as file:
            pydicom.dcmread(file, stop_before_pixels=True)
            file.seek(PIXEL_DATA_HEADER_BYTES, os.SEEK_CUR)
            pydicom.encaps.parse_basic_offsets(file)
            stream = next(pydicom.encaps.generate_fragments(file))
        after_start = stream.index(JPEG2000_START) + JPEG2000_START_BYTES
        coding_style = stream.index(CODING_STYLE_MARKER, after_start)
        return stream[coding_style + COLOUR_TRANSFORM_OFFSET] == 0

    @cached_property
    def frame_reader(self) -> "ImageFileReader":
        from highdicom.io import ImageFileReader  # It takes a second to import.

        return ImageFileReader(self.path).__enter__()

    @cached_property
    def frame_numbers(self) -> dict[tuple[int, ...], int]:
        """Each frame's number, by its plane, row and column."""
        tags = self.tags
        if tags.get("DimensionOrganizationType") == "TILED_FULL":
            width, height = self.size
            shape = (self.plane_count, math.ceil(height / tags.Rows), math.ceil(width / tags.Columns))
            return {place: number for number, place in enumerate(np.ndindex(shape))}

        positions = [frame.PlanePositionSlideSequence[0] for frame in tags.PerFrameFunctionalGroupsSequence]
        if self.plane_count > 1:
            z_offsets = [read_z_offset(position) for position in positions]
            planes = np.unique(z_offsets, return_inverse=True)[1].tolist()
        else:
            planes = [0] * len(positions)
        rows = [(position.RowPositionInTotalImagePixelMatrix - 1) // tags.Rows for position in positions]
        cols = [(position.ColumnPositionInTotalImagePixelMatrix - 1) // tags.Columns for position in positions]
        return {place: number for number, place in enumerate(zip(planes, rows, cols, strict=True))}

    def read_frame(self, plane: int, col: int, row: int) -> np.ndarray | None:
        """Return a stored tile as RGB, or None where nothing was stored."""
        number = self.frame_numbers.get((plane, row, col))
        if number is None:
            return None
        reader = self.frame_reader  # Outside the `try`: a file that does not open is more than one corrupt tile.
        try:
            pixels = reader.read_frame(number, correct_color=False)
        except (OSError, RuntimeError, ValueError) as error:
            raise CorruptPixels(str(error)) from error
        if self.decodes_to_ycbcr:
            return convert_to_rgb(pixels, "YCbCr")
        return to_rgb(np.atleast_3d(pixels))


def read_z_offset(position: pydicom.Dataset) -> float:
    return float(position.get("ZOffsetInSlideCoordinateSystem") or 0)


def read_instances(path: Path) -> list[Instance]:
    """Return the levels of a file's series, the finest first, without its label, its overview and any copies."""
    with pydicom.config.disable_value_validation():
        instances = [Instance(file, pydicom.dcmread(file, stop_before_pixels=True)) for file in files_of_series(path)]
    by_uid = {}
    for instance in instances:
        if "VOLUME" in instance.tags.get("ImageType", ()):
            by_uid[instance.tags.get("SOPInstanceUID")] = instance
    return sorted(by_uid.values(), key=lambda instance: (instance.spacing or (0, 0), instance.z_offset))


class DicomDecoder:
    """Reads what OpenSlide refuses or misreads: focal planes, levels padded to one size, and mislabelled YCbCr."""

    def __init__(self, path: Path) -> None:
        self.instances = read_instances(path)
        self.rasters = [(instance, plane) for instance in self.instances for plane in range(instance.plane_count)]

    def read(self, level: int, x: int, y: int, width: int, height: int) -> np.ndarray:
        instance, plane = self.rasters[level]
        tile_size = (instance.tags.Columns, instance.tags.Rows)
        return assemble_region(partial(instance.read_frame, plane), tile_size, x, y, width, height)

    @property
    def is_beyond_openslide(self) -> bool:
        """Whether the series needs this decoder, and is one that it can read."""
        if any("ConcatenationUID" in instance.tags or not instance.spacing for instance in self.instances):
            return False
        distinct_sizes = {instance.size for instance in self.instances}
        if len(distinct_sizes) < len(self.rasters):
            return True
        return any(instance.decodes_to_ycbcr for instance in self.instances)

    def spacing_ratio(self, size: Size, full_size: Size) -> float | None:
        """Return how many times coarser the level of `size` is stated to be than that of `full_size`, if at all."""
        spacings = {instance.size: instance.spacing for instance in self.instances}
        spacing = spacings.get(size)
        full_spacing = spacings.get(full_size)
        if spacing and full_spacing and spacing[0] > full_spacing[0]:
            return spacing[0] / full_spacing[0]
        return None

    def header(self) -> Header:
        """Return the header of a series that `is_beyond_openslide`."""
        finest = self.instances[0]
        assert finest.spacing
        if finest.tags.BitsAllocated != 8:
            raise SlideError(f"its samples have {finest.tags.BitsAllocated} bits", "export it as 8-bit RGB")
        self.require_one_scan()
        levels_by_spacing: dict[tuple[float, float], list[Level]] = defaultdict(list)
        for number, (instance, _) in enumerate(self.rasters):
            assert instance.spacing
            ratio = instance.spacing[0] / finest.spacing[0]
            levels_by_spacing[instance.spacing].append(make_level(number, instance.size, finest.size, ratio))
        return Header(
            decoder="pydicom",
            planes=pyramids_by_plane(levels_by_spacing.values(), plane_count=len(levels_by_spacing[finest.spacing])),
            scale=StatedScale(*finest.spacing),
            vendor="dicom",
        )

    def require_one_scan(self) -> None:
        """Refuse several full-size images, unless they are focal planes: of one size, and at different heights."""
        finest = [instance for instance in self.instances if instance.spacing == self.instances[0].spacing]
        z_offsets = {instance.z_offset for instance in finest}
        sizes = {instance.size for instance in finest}
        if len(z_offsets) < len(finest) or len(sizes) > 1:
            cause = f"its series holds {len(finest)} full-size images"
            raise SlideError(cause, "export each scan as a series of its own")
