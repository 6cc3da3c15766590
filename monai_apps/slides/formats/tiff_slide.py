"""A TIFF or an OME-TIFF as a slide: its header and its decoder."""

from pathlib import Path

import numpy as np

from monai_apps.base.errors import SlideError, remarks, some
from monai_apps.slides.formats.decoders import prefer_cucim
from monai_apps.slides.formats.dicom import is_dicom
from monai_apps.slides.formats.header import Header, Pyramid, SlideFile, StatedScale, make_level, pyramids_by_plane
from monai_apps.slides.formats.pixels import bits_remark, count_used_bits
from monai_apps.slides.formats.tiff import Raster, is_tiff
from monai_apps.slides.formats.tiff_images import JOIN_PARTS, list_images, open_tiff
from monai_apps.slides.formats.tiff_metadata import companion_file
from monai_apps.slides.formats.tiff_scans import Scan, group_into_scans, is_overview, spacing_ratio

# These are TIFFs too, but their first page may be anything, and their tiles may overlap.
SCANNER_TIFF_SUFFIXES = {".bif", ".scn", ".ndpi", ".avs"}
MAX_LISTED_SCENES = 8


def is_generic_tiff(file: SlideFile) -> bool:
    """Return whether a file is a TIFF that is in no scanner's own format."""
    if not is_tiff(file.path) or is_dicom(file.path):
        return False
    if file.vendor is None:
        return file.suffix not in SCANNER_TIFF_SUFFIXES
    return file.vendor == "generic-tiff"


def read_tiff_header(file: SlideFile) -> Header:
    """Return the header of the chosen scene."""
    decoder = TiffDecoder(file.path)
    header = decoder.header(file.scene)
    # cuCIM numbers the levels as they lie in the file, so it serves only a file that is one pyramid, in order.
    if [level.raster for level in header.planes[0]] == list(range(len(decoder.rasters))):
        return prefer_cucim(header, file.path, reference=decoder)
    return header


class TiffDecoder:
    """Reads any of a TIFF's rasters with tifffile. They are numbered through all of the file's images and planes."""

    def __init__(self, path: Path) -> None:
        with open_tiff(path) as tiff:
            self.description = tiff.pages.first.description
            self.companion = companion_file(tiff)
            self.vendor = "aperio" if self.description.startswith("Aperio") else "generic-tiff"
            images = list_images(tiff, pages_are_planes=self.vendor == "aperio")
        self.rasters = [raster for image in images for raster in image.planes]
        self.scans = group_into_scans(images)
        self.scan_by_raster: dict[Raster, Scan] = {}
        for scan in self.scans:
            for image in (scan.image, *scan.levels):
                self.scan_by_raster.update(dict.fromkeys(image.planes, scan))
        self.measured_rasters: set[Raster] = set()

    def read(self, level: int, x: int, y: int, width: int, height: int) -> np.ndarray:
        raster = self.rasters[level]
        self.measure_bits(raster)
        return raster.read(x, y, width, height)

    def measure_bits(self, raster: Raster) -> None:
        """Set how many bits a 16-bit raster uses. All the levels of a scan take that from its coarsest."""
        if raster in self.measured_rasters or raster.layout.dtype == np.uint8:
            return
        scan = self.scan_by_raster[raster]
        coarsest = min([scan.image, *scan.levels], key=lambda image: image.size)
        raster.bits = count_used_bits(coarsest.planes[0].sample_values())
        self.measured_rasters.add(raster)

    def header(self, scene: int | None) -> Header:
        scan, remark = self.choose_scan(scene)
        planes = self.pyramids(scan)
        scale = scan.image.metadata.scale
        if self.companion:
            part_of_set = f"it is one part of a set that {self.companion} describes"
            remark = remarks(remark, f"{part_of_set}, and only this part was read")
            scale = StatedScale(x=scale.x, y=scale.y, why_missing=f"{part_of_set}, and the scale stands there")
        finest = scan.image.planes[0]
        if finest.layout.dtype != np.uint8:
            self.measure_bits(finest)
            remark = remarks(remark, bits_remark(finest.bits))
        if scan.image.channel_count > 3:
            remark = remarks(remark, f"3 of its {scan.image.channel_count} channels were read as red, green and blue")
        return Header(
            decoder="tifffile",
            planes=planes,
            scale=scale,
            vendor=self.vendor,
            comment=self.description,
            remark=remark,
            in_strips=not scan.image.is_tiled,
        )

    def choose_scan(self, scene: int | None) -> tuple[Scan, str]:
        """Return the scan that is a scene, counted from 1, and a remark on what was passed over."""
        if not self.scans:
            raise SlideError("its pixels lie in other files", JOIN_PARTS)
        overviews = [scan for scan in self.scans if is_overview(scan.image, self.scans)]
        scenes = [scan for scan in self.scans if scan not in overviews] or self.scans
        number = scene or 1
        if number > len(scenes) or (scene is None and len(scenes) > 1):
            raise scene_choice_error(scenes)

        remark = f"scene {scene} of {len(scenes)}" if len(scenes) > 1 else ""
        if overviews:
            descriptions = [f"({overview.image.describe()})" for overview in overviews]
            remark = remarks(remark, f"passed over as an overview: {some(descriptions)}")
        return scenes[number - 1], remark

    def pyramids(self, scan: Scan) -> tuple[Pyramid, ...]:
        """Return a pyramid for each of a scan's focal planes. Raise `SlideError` if a level cannot be decoded."""
        full = scan.image
        resolutions = []
        for image in (full, *scan.levels):
            # A thumbnail is stored with less care than a level.
            is_thumbnail = full.is_tiled and not image.is_tiled and not image.is_subifd
            if is_thumbnail:
                continue
            image.planes[0].require_readable()
            ratio = spacing_ratio(image, full)
            numbers = [self.rasters.index(raster) for raster in image.planes]
            resolutions.append([make_level(number, image.size, full.size, ratio) for number in numbers])
        resolutions.sort(key=lambda planes: planes[0].downsample)
        return pyramids_by_plane(resolutions, plane_count=len(full.planes))


def scene_choice_error(scenes: list[Scan]) -> SlideError:
    """Return the error that lists a file's scenes, for a user who chose none or one that is not there."""
    descriptions = [f"{number} ({scan.image.describe()})" for number, scan in enumerate(scenes, start=1)]
    noun = "scenes" if len(scenes) > 1 else "scene"
    return SlideError(
        f"the file holds {len(scenes)} {noun}: {some(descriptions, MAX_LISTED_SCENES)}",
        "choose one in a manifest's scene column, or give each a row and a slide_id of its own",
    )
