import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from monai_apps.tiling.grid import Grid, boxes_of, cells_of


@given(step=st.floats(3, 30), other=st.floats(3, 30), seed=st.integers(0, 99))
def test_tumour_is_carried_between_grids_by_area(step, other, seed):
    grid, theirs = (Grid(step=side, cols=int(100 / side), rows=int(70 / side)) for side in (step, other))
    found = np.random.default_rng(seed).random((theirs.rows, theirs.cols)) < 0.6
    shape = shapely.union_all(shapely.box(*theirs.boxes(cells_of(found)).T))
    tiles = shapely.box(*grid.boxes(cells_of(np.ones((grid.rows, grid.cols)))).T)
    expected = (shapely.area(shapely.intersection(tiles, shape)) / step**2).reshape(grid.rows, grid.cols)
    assert grid.cover_by_mask(found, other, other) == pytest.approx(expected, abs=1e-6)
    assert grid.cover_by_shape(shape) == pytest.approx(expected, abs=1e-6)


def test_a_tile_of_exactly_nine_tenths_is_not_over_nine_tenths():
    cover = Grid(step=299.6, cols=2, rows=1).cover_by_shape(shapely.box(0, 0, 299.6 * 1.9, 299.6))
    assert cover.tolist() == [[1, 0.9]]


@given(step=st.floats(20, 2000))
def test_tiles_meet_without_gaps_or_drift(step):
    boxes = boxes_of(Grid(step=step, cols=500, rows=1).table(cells_of(np.ones((1, 500)))))
    assert np.array_equal(boxes[1:, 0], boxes[:-1, 2])
    assert abs(boxes[-1, 2] - 500 * step) <= 0.5
