import contextlib
import json
import math

import pytest
import shapely
from defusedxml import ElementTree
from hypothesis import given, settings
from hypothesis import strategies as st

from builders import feature, rectangle, region, write_imagescope, write_qupath
from monai_apps.base.errors import SlideError
from monai_apps.outlines import formats as outline_formats
from monai_apps.outlines import regions as outlines
from monai_apps.outlines.files import read_outlines

SQUARE, HOLE = rectangle(0, 0, 100, 100), rectangle(10, 10, 30, 30)
ELSEWHERE = rectangle(200, 0, 250, 100)


def read_tumor(path, label=None):
    return outlines.read_tumor(path, label).shape


@pytest.mark.parametrize(
    ("layers", "area"),
    [
        ([("", [region([(0, 0), (100, 100), (100, 0), (0, 100)])])], 5000),
        ([("", [region([*SQUARE, (0, 0), *SQUARE])])], 10_000),
        ([("", [region(SQUARE), region(HOLE, negative=1)])], 9600),
        ([("tumor", [region(SQUARE)]), ("", [region(HOLE, negative=1)])], 9600),
        ([("tumor", [region(SQUARE)]), ("fat", [region(ELSEWHERE), region(HOLE, negative=1)])], 10_000),
        ([("", [region(SQUARE)]), ("", [region([(0, 0), (500, 500)], 4), region([(5, 5)], 3)])], 10_000),
        ([("", [region(rectangle(0, 0, 200, 50), 1)])], 10_000),
        ([("", [region([(200, 50), (0, 0)], 1)])], 10_000),
        ([("", [region([(0, 0), (200, 100)], 2)])], math.pi * 100 * 50),
        ([(" Tumour ", [region(SQUARE)]), ("non-tumor", [region(ELSEWHERE)])], 10_000),
        ([("", [region(SQUARE, text="TUMOR"), region(ELSEWHERE)])], 10_000),
        ([("", [region(rectangle("0,5", "0,5", "100,5", "100,5"))])], 10_000),
    ],
)
def test_imagescope_areas(tmp_path, layers, area):
    assert read_tumor(write_imagescope(tmp_path / "a.xml", *layers)).area == pytest.approx(area, rel=1e-4)


def test_qupath_holes_are_left_out_and_points_and_cells_ignored(tmp_path):
    point = feature(SQUARE) | {"geometry": {"type": "Point", "coordinates": [300, 300]}}
    path = write_qupath(tmp_path / "a.geojson", feature(SQUARE, HOLE), point, feature(ELSEWHERE, kind="cell"))
    assert read_tumor(path).area == 9600


def test_other_names_are_listed_and_can_be_chosen(tmp_path):
    path = write_imagescope(tmp_path / "a.xml", ("melanoma", [region(SQUARE)]), ("", [region(ELSEWHERE)]))
    with pytest.raises(SlideError, match=r"'melanoma' \(1\), 'layer 2' \(1\).*--tumor-label"):
        read_tumor(path)
    assert [read_tumor(path, label).area for label in ("Melanoma", "layer 2", "melanoma, layer 2")] == [1e4, 5e3, 15e3]


def test_xml_entities_are_not_expanded(tmp_path):
    (tmp_path / "a.xml").write_text('<!DOCTYPE a [<!ENTITY name "tumor">]><Annotations>&name;</Annotations>')
    with pytest.raises(SlideError, match="entities"):
        read_tumor(tmp_path / "a.xml")


def test_limits_on_vertices_and_nesting(tmp_path, monkeypatch):
    (tmp_path / "deep.json").write_text("[" * 100_000)
    with pytest.raises(SlideError, match="cannot be read"):
        read_tumor(tmp_path / "deep.json")
    monkeypatch.setattr(outline_formats, "MAX_VERTICES", 7)
    with pytest.raises(SlideError, match="over 7 vertices"):
        read_tumor(write_imagescope(tmp_path / "a.xml", ("", [region(SQUARE)] * 2)))


WORDS = st.sampled_from(
    [
        "type",
        "Feature",
        "Polygon",
        "MultiPolygon",
        "GeometryCollection",
        "geometry",
        "geometries",
        "coordinates",
        "properties",
        "features",
        *("classification", "name", "names", "Tumor"),
    ]
)
JSON = st.recursive(
    st.none() | st.floats() | st.integers() | WORDS, lambda inner: st.lists(inner) | st.dictionaries(WORDS, inner)
)
RING = st.lists(st.lists(st.integers(0, 9) | st.floats(), max_size=3), max_size=8)


@settings(max_examples=150)
@given(JSON | st.builds(lambda rings: {"type": "Polygon", "coordinates": rings}, st.lists(RING, max_size=3)))
def test_any_json_gives_an_area_or_a_message(tmp_path_factory, document):
    path = tmp_path_factory.getbasetemp() / "fuzz.json"
    path.write_text(json.dumps(document))
    with contextlib.suppress(SlideError):
        tumor = read_tumor(path)
        assert tumor.is_valid and tumor.area > 0


@settings(max_examples=150)
@given(st.lists(st.tuples(*[st.integers(0, 9) | st.sampled_from(["", "nan", "1e99", "x"])] * 2)), st.integers(0, 5))
def test_any_imagescope_region_gives_an_area_or_a_message(tmp_path_factory, points, kind):
    path = write_imagescope(tmp_path_factory.getbasetemp() / "fuzz.xml", ("", [region(points, kind)]))
    with contextlib.suppress(SlideError):
        tumor = read_tumor(path)
        assert tumor.is_valid and 0 < tumor.area <= 81


def test_areas_agree_with_those_that_imagescope_saved(reference):
    for path in (reference / "annotations/aperio_xml").iterdir():
        saved = [float(one.get("Area")) for one in ElementTree.parse(path).iter("Region") if one.get("Type") != "4"]
        # ImageScope subtracts the smaller lobe of a line that crosses itself.
        assert [outline.shape.area for outline in read_outlines(path).areas] == pytest.approx(saved, rel=0.006), (
            path.name
        )


def test_one_slide_in_two_formats_gives_one_tumour(reference):
    imagescope = read_tumor(reference / "annotations/aperio_xml/TCGA-EJ-5519-01Z-00-DX1.xml", "CaP")
    qupath = read_tumor(reference / "annotations/qupath_geojson/TCGA-EJ-5519-01Z-00-DX1.json")
    assert shapely.symmetric_difference(imagescope, qupath).area < 1e-4 * qupath.area


def test_real_negative_regions_are_holes_and_rulers_no_layer(reference):
    tumor = read_tumor(reference / "annotations/aperio_xml/xml2mask_negative_rulers.xml")
    assert tumor.area == pytest.approx(172_764_736 - 109_652 - 79_695 - 48_707, rel=1e-4)


# Counted in the files themselves. With no label, the file is read without being asked.
@pytest.mark.parametrize(
    ("name", "label", "count"),
    [
        ("aperio_xml/CMU-1-Small-Region.xml", None, 1),
        ("aperio_xml/slideseg_example.xml", "BALT hyperplasia", 14),
        ("asap_xml/CMU-1_classification.xml", "malignant", 4),
        ("asap_xml/CMU-1_detection.xml", "malignant", 23),
        ("asap_xml/CMU-1_segmentation.xml", "malignant", 4),
        ("asap_xml/TCGA-2H-A9GF_RES.xml", "tissue", 8),
        ("asap_xml/camelyon16_tumor_009.xml", "metastasis", 6),
        ("qupath_geojson/MultiPolygon.geojson", "C18", None),
        ("qupath_geojson/objects2.geojson", None, 2),
        ("qupath_geojson/qupath05.geojson", "UT", 3),
        ("qupath_geojson/qupath_core_polygon.geojson", None, 1),
    ],
)
def test_real_files(reference, name, label, count):
    path = reference / "annotations" / name
    assert count in (None, len(read_outlines(path).areas))
    if label:
        with pytest.raises(SlideError, match=f"'{label}'"):
            read_tumor(path)
    tumor = read_tumor(path, label)
    assert tumor.is_valid and tumor.area > 0
