"""The images in a TIFF, and which of them are scans, their levels and their focal planes."""

import math
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image
from tifffile import TiffFile, TiffFileError, TiffPageSeries

from monai_apps.base.errors import SlideError, remarks, some
from monai_apps.slides.formats.decoders import CorruptPixels, Incomplete, bits_remark, used_bits
from monai_apps.slides.formats.header import Header, Level, Size, StatedScale, level_of
from monai_apps.slides.formats.tiff import Raster
from monai_apps.slides.formats.tiff_metadata import Facts, facts_of, metadata_file
from monai_apps.slides.scale import PLAUSIBLE_MPP

CUT_SHORT = "the file is cut short"
COPY_AGAIN = "copy it again, or wait until the copy has finished"
JOIN_PARTS = "join the parts into one OME-TIFF with Bio-Formats' bfconvert"
NO_SCAN = re.compile(r"(?i)(^|[\W_])(label|macro|overview|thumbnail|preview)([ _]image| \d+x\d+)?\W*$")
# Beside a scan, an image this coarse, or this small and untiled, is an overview.
OVERVIEW_MPP, OVERVIEW_RATIO, OVERVIEW_PX = 2.0, 3, 2048
MIN_SHRINK = 1.2
WINDOWS, WINDOW_PX, MAX_DIFFERENCE = 16, 32, 20


@dataclass(eq=False)
class Picture:
    """One image at one resolution."""

    facts: Facts
    planes: list[Raster]
    channels: int
    levels: list["Picture"] = field(default_factory=list)

    @property
    def size(self) -> Size:
        return self.planes[0].first.size

    @property
    def place(self) -> tuple[int, ...]:
        return self.planes[0].first.page.treeindex

    @property
    def tiled(self) -> bool:
        return self.planes[0].first.layout.is_tiled

    @property
    def reduced(self) -> bool:
        return self.planes[0].first.layout.is_reduced

    @property
    def padded(self) -> np.ndarray:
        """For each axis, whether it may be."""
        return self.tiled & (np.remainder(self.size, self.planes[0].first.segment) == 0)

    @property
    def mpp(self) -> float | None:
        mpp = self.facts.scale.x
        return mpp if mpp and PLAUSIBLE_MPP[0] <= mpp <= PLAUSIBLE_MPP[1] else None

    @property
    def words(self) -> str:
        name = f"'{self.facts.name}', " if self.facts.name else ""
        return f"{name}{self.size[0]:,} x {self.size[1]:,} px" + (f" at {self.mpp:.3g} µm" if self.mpp else "")

    def spacing_ratio(self, scan: "Picture") -> float | None:
        """If it fits the size, padded or not. Many writers repeat the full picture's resolution on every level."""
        if not (self.facts.scale.x and scan.facts.scale.x):
            return None
        ratio = self.facts.scale.x / scan.facts.scale.x
        slack = np.where(self.padded, self.planes[0].first.segment, 1.5)
        fits = np.abs(np.divide(scan.size, ratio) - self.size) < slack
        return ratio if ratio >= MIN_SHRINK and fits.all() else None

    def is_level_of(self, scan: "Picture") -> bool:
        """`pyramid.require_agreement` looks more closely at those that are."""
        shrink = max(scan.size) / max(self.size)
        same_shape = np.abs(np.divide(scan.size, shrink) - self.size).max() < 2
        if len(self.place) > 1 or (self.reduced and (same_shape or self.padded.all())):
            return shrink > 1
        return bool(self.spacing_ratio(scan) or (shrink >= MIN_SHRINK and same_shape and self.resembles(scan)))

    def resembles(self, scan: "Picture") -> bool:
        """Nothing else tells an unmarked level from a smaller scene of the same shape."""
        side, shrink, unlike = min(WINDOW_PX, *self.size), np.divide(scan.size, self.size), 0
        for corner in np.random.default_rng(0).integers(np.subtract(self.size, side - 1), size=(WINDOWS, 2)):
            box = np.array([*corner, side, side])
            try:
                own, theirs = (
                    np.asarray(
                        Image.fromarray(one.planes[0].read(*place.tolist())).resize((2, 2), Image.Resampling.BOX), int
                    )
                    for one, place in ((self, box), (scan, (box * np.tile(shrink, 2)).astype(int)))
                )
            except CorruptPixels:
                continue
            unlike += np.abs(own - theirs).mean() > MAX_DIFFERENCE
        return unlike < 2

    def is_overview_beside(self, scans: list["Picture"]) -> bool:
        if self.reduced and not all(scan.reduced for scan in scans):
            return True
        if self.mpp and self.mpp > OVERVIEW_MPP:
            return any(scan.mpp and self.mpp >= OVERVIEW_RATIO * scan.mpp for scan in scans)
        return max(self.size) <= OVERVIEW_PX and any(
            (scan.mpp and not self.mpp) or (scan.tiled and not self.tiled and not self.facts.own_scale)
            for scan in scans
        )


def pictures_of(path: Path, series: TiffPageSeries, facts: Facts, stacked: bool) -> Iterator[Picture]:
    """Pages along an axis that is neither colour nor depth, such as time, are pictures of their own."""
    pages = list(series.pages)
    if not (here := [page for page in pages if page is not None and page.parent.filehandle.path == str(path)]):
        return  # Another file of the set holds this image.
    if len(here) < len(pages):
        raise SlideError("some of its planes lie in other files, or are missing", JOIN_PARTS)
    axes = {axis: size for axis, size in zip(series.axes, series.shape, strict=True) if axis not in "YXS"}
    if series.keyframe.imagedepth > 1:
        axes.pop("Z", None)
    if math.prod(axes.values()) != len(pages):
        raise SlideError("its planes are stored in one piece, as ImageJ stores large stacks", "save it as OME-TIFF")
    if series.keyframe.samplesperpixel == 1 and list(axes.values()) == [3] and "Z" not in axes:
        axes = {"C": 3}
    elif stacked:
        axes = {"Z": len(pages)}
    own = "ZC" if series.keyframe.samplesperpixel == 1 else "Z"
    order = sorted(range(len(axes)), key=lambda place: own.find(list(axes)[place]))
    depth, channels = axes.get("Z", 1), axes.get("C", 1) if "C" in own else 1
    colours = facts.rgb_order or range(min(3, channels))
    for stack in np.arange(len(pages)).reshape(list(axes.values())).transpose(order).reshape(-1, depth, channels):
        planes = [Raster(path, [here[plane[channel]] for channel in colours if channel < channels]) for plane in stack]
        yield Picture(facts, planes, channels)


def require_whole(tiff: TiffFile) -> None:
    """tifffile reads what it can of a half-copied file."""
    file, pages = tiff.filehandle, tiff.pages
    if not len(pages):
        raise Incomplete(CUT_SHORT, COPY_AGAIN)
    file.seek(pages.next_page_offset or 0)
    pointer = file.read(tiff.tiff.offsetsize)
    ends = [struct.unpack(tiff.tiff.offsetformat, pointer.ljust(tiff.tiff.offsetsize, b"\xff"))[0]]
    for page in pages:
        if any(offset >= file.size for offset in page.subifds or ()):
            raise Incomplete(CUT_SHORT, COPY_AGAIN)
        for own in (page, *(page.aspage().pages or ())):
            if len(own.dataoffsets) == len(own.databytecounts) > 0:
                ends.append(np.add(own.dataoffsets, own.databytecounts).max())
            elif own.index == 0 or own.aspage().is_tiled:  # Tools that remove a label may leave its page empty.
                raise Incomplete(CUT_SHORT, COPY_AGAIN)
    if max(ends) > file.size:
        raise Incomplete(CUT_SHORT, COPY_AGAIN)


def require_whole_file(path: Path) -> None:
    try:
        with TiffFile(path) as tiff:
            require_whole(tiff)
    except (TiffFileError, struct.error) as error:
        raise Incomplete(CUT_SHORT, f"{COPY_AGAIN} ({error})") from error


def open_tiff(path: Path) -> TiffFile:
    """tifffile takes an SVS file's second page for its thumbnail, whatever it is."""
    tiff = TiffFile(path, is_svs=False)
    try:
        _ = tiff.series
    except RuntimeError:  # A converter has copied a description that no longer fits the pages.
        tiff.close()
        return TiffFile(path, is_svs=False, is_imagej=False, is_shaped=False)
    return tiff


class TiffDecoder:
    def __init__(self, path: Path) -> None:
        with open_tiff(path) as tiff:
            self.comment, self.companion = tiff.pages.first.description, metadata_file(tiff)
            self.vendor = "aperio" if self.comment.startswith("Aperio") else "generic-tiff"
            self.pictures = [
                picture
                for series, facts in facts_of(tiff)
                for picture in pictures_of(Path(tiff.filehandle.path), series, facts, self.vendor == "aperio")
            ]
        self.rasters = [raster for picture in self.pictures for raster in picture.planes]
        self.scans = self.with_levels()
        self.scan_of = {raster: scan for scan in self.scans for one in (scan, *scan.levels) for raster in one.planes}
        self.measured: set[Raster] = set()

    def with_levels(self) -> list[Picture]:
        """A picture that could be a level of several scans belongs to the one that it follows."""
        named = [picture for picture in self.pictures if not NO_SCAN.search(picture.facts.name)]
        scans: list[Picture] = []
        for picture in sorted(named or self.pictures, key=lambda one: (len(one.place), -np.prod(one.size))):
            fitting = [scan for scan in scans if picture.is_level_of(scan)]
            if before := [scan for scan in fitting if scan.place <= picture.place] or fitting:
                max(before, key=lambda scan: scan.place).levels.append(picture)
            elif len(picture.place) == 1:
                scans.append(picture)
        return sorted(scans, key=lambda scan: scan.place)

    def raster(self, number: int) -> Raster:
        """All levels of a scan take their depth from its coarsest."""
        raster = self.rasters[number]
        if raster not in self.measured and raster.first.layout.dtype != np.uint8:
            scan = self.scan_of[raster]
            raster.bits = used_bits(min([scan, *scan.levels], key=lambda one: one.size).planes[0].some_samples())
        self.measured.add(raster)
        return raster

    def read(self, level: int, x: int, y: int, width: int, height: int) -> np.ndarray:
        return self.raster(level).read(x, y, width, height)

    def chosen(self, scene: int | None) -> tuple[Picture, str]:
        """The scan, and what was passed over."""
        if not self.scans:
            raise SlideError("its pixels lie in other files", JOIN_PARTS)
        overviews = [scan for scan in self.scans if scan.is_overview_beside(self.scans)]
        scenes = [scan for scan in self.scans if scan not in overviews] or self.scans
        if (scene is None and len(scenes) > 1) or (scene or 1) > len(scenes):
            held = some([f"{number} ({scan.words})" for number, scan in enumerate(scenes, 1)], 8)
            raise SlideError(
                f"the file holds {len(scenes)} scene{'s' * (len(scenes) > 1)}: {held}",
                "choose one in a manifest's scene column, or give each a row and a slide_id of its own",
            )
        passed = f"passed over as an overview: {some([f'({one.words})' for one in overviews])}" if overviews else ""
        return scenes[(scene or 1) - 1], remarks(f"scene {scene} of {len(scenes)}" * (len(scenes) > 1), passed)

    def header(self, scene: int | None) -> Header:
        scan, remark = self.chosen(scene)
        # A thumbnail is stored with less care than a level.
        levels = [one for one in scan.levels if one.tiled or not scan.tiled or len(one.place) > 1]
        for picture in (scan, *levels):
            picture.planes[0].require_readable()

        def level(picture: Picture, plane: int) -> Level:
            raster = picture.planes[plane if len(picture.planes) == len(scan.planes) else 0]
            return level_of(self.rasters.index(raster), picture.size, scan.size, picture.spacing_ratio(scan))

        planes = [[level(picture, plane) for picture in (scan, *levels)] for plane in range(len(scan.planes))]
        first, scale = self.raster(planes[0][0].raster), scan.facts.scale
        if self.companion:
            apart = f"it is one part of a set that {self.companion} describes"
            remark = remarks(remark, f"{apart}, and only this part was read")
            scale = StatedScale(scale.x, scale.y, absence=f"{apart}, and the scale stands there")
        return Header(
            decoder="tifffile",
            planes=tuple(tuple(sorted(levels, key=lambda level: level.downsample)) for levels in planes),
            scale=scale,
            vendor=self.vendor,
            comment=self.comment,
            remark=remarks(
                remark,
                bits_remark(first.bits) if first.first.layout.dtype != np.uint8 else "",
                f"3 of its {scan.channels} channels were read as red, green and blue" * (scan.channels > 3),
            ),
            in_strips=not scan.tiled,
        )
