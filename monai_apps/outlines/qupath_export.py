"""A tumour as GeoJSON that QuPath opens."""

from typing import Any

import shapely

TUMOR_PROPERTIES = {"objectType": "annotation", "classification": {"name": "Tumor", "color": [200, 0, 0]}}


def tumor_document(tumor: shapely.Geometry, qupath_origin: tuple[int, int]) -> dict[str, Any]:
    """Return a collection of one annotation. QuPath counts its pixels from `qupath_origin`."""
    geometry = shapely.transform(tumor, lambda points: points - qupath_origin).__geo_interface__
    annotation = {"type": "Feature", "geometry": geometry, "properties": TUMOR_PROPERTIES}
    return {"type": "FeatureCollection", "features": [annotation]}
