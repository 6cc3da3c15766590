"""Small slides and outlines whose truth is known."""

import json

import numpy as np
import tifffile
from PIL import Image

PINK, GLASS = (205, 120, 180), (244, 244, 244)


def tissue(width, height, seed=0):
    """Pink with a grain, so that JPEG has something to store and resampling something to get wrong."""
    coarse = np.random.default_rng(seed).normal(PINK, 12, (height // 8 + 1, width // 8 + 1, 3))
    return np.array(Image.fromarray(coarse.clip(0, 255).astype(np.uint8)).resize((width, height)))


def glass(width, height):
    return np.full((height, width, 3), GLASS, np.uint8)


def aperio(mpp=None, power=None):
    return "Aperio Image Library\nheader" + (f"|AppMag = {power}" if power else "") + (f"|MPP = {mpp}" if mpp else "")


def write_slide(path, pixels, mpp=0.5, shrinks=(1,), description=None, **options):
    """A pyramid whose levels have their sizes rounded down, as scanners round them."""
    image = Image.fromarray(pixels)
    options = {"compression": "jpeg", "compressionargs": {"level": 92}} | options
    with tifffile.TiffWriter(path) as tiff:
        for shrink in shrinks:
            level = image.resize((image.width // shrink, image.height // shrink), Image.Resampling.BOX)
            text = aperio(mpp) if description is None else description
            tiff.write(np.asarray(level), tile=(256, 256), description=text, metadata=None, **options)
    return path


def write_leica(path, pixels, offset, canvas, mpp=0.5):
    """A Leica SCN file: one scanned area at `offset` on a larger, transparent canvas."""
    height, width = pixels.shape[:2]
    nm = round(mpp * 1000)
    description = (
        '<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">'
        f'<collection sizeX="{canvas[0] * nm}" sizeY="{canvas[1] * nm}"><barcode>eA==</barcode><image>'
        '<creationDate>2020</creationDate><device model="SCN400" version="1"/>'
        f'<pixels sizeX="{width}" sizeY="{height}"><dimension sizeX="{width}" sizeY="{height}" r="0" ifd="0"/></pixels>'
        f'<view sizeX="{width * nm}" sizeY="{height * nm}" offsetX="{offset[0] * nm}" offsetY="{offset[1] * nm}"/>'
        "<scanSettings><objectiveSettings><objective>20</objective></objectiveSettings><illuminationSettings>"
        "<numericalAperture>0.4</numericalAperture><illuminationSource>brightfield</illuminationSource>"
        "</illuminationSettings></scanSettings></image></collection></scn>"
    )
    resolution = {"resolution": (1e4 / mpp,) * 2, "resolutionunit": "CENTIMETER"}
    return write_slide(path, pixels, description=description, **resolution)


def corrupt(path, tiles, offset=0):
    """Zero stored tiles from `offset` bytes on."""
    with tifffile.TiffFile(path) as tiff:
        spans = [(tiff.pages[0].dataoffsets[n], tiff.pages[0].databytecounts[n]) for n in tiles]
    with path.open("r+b") as file:
        for start, length in spans:
            file.seek(start + offset)
            file.write(bytes(length - offset))
    return path


def rectangle(left, top, right, bottom):
    return [(left, top), (right, top), (right, bottom), (left, bottom)]


def region(points, kind=0, negative=0, text=""):
    vertices = "".join(f'<Vertex X="{x}" Y="{y}"/>' for x, y in points)
    return f'<Region Type="{kind}" NegativeROA="{negative}" Text="{text}"><Vertices>{vertices}</Vertices></Region>'


def write_imagescope(path, *layers):
    """Each layer is (name, [regions])."""
    body = "".join(
        f'<Annotation Id="{number}" Name="{name}"><Regions>{"".join(regions)}</Regions></Annotation>'
        for number, (name, regions) in enumerate(layers, 1)
    )
    path.write_text(f"<Annotations>{body}</Annotations>")
    return path


def feature(*rings, name="Tumor", kind="annotation"):
    geometry = {"type": "Polygon", "coordinates": [[*ring, ring[0]] for ring in rings]}
    properties = {"objectType": kind} | ({"classification": {"name": name}} if name else {})
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def write_qupath(path, *features):
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return path


def snapshot(folder):
    return {file.relative_to(folder): file.read_bytes() for file in sorted(folder.rglob("*")) if file.is_file()}
