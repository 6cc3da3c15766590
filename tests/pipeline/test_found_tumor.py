"""What a biomarker makes of TumorNet's tiles, and the U-Net of separate pieces."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import shapely
import torch

from builders import write_slide
from monai_apps.bundle.loading import load_model
from monai_apps.cohort.manifest import read_manifest
from monai_apps.networks.tile_grid import pack_pieces
from monai_apps.pipeline.found_tumor import (
    is_new_to_tumornet,
    is_pigmented,
    new_tissue_remark,
    objection_to,
    pigment_remark,
    without_holes,
)
from monai_apps.pipeline.region import TumorRegion
from monai_apps.tiling.grid import Grid, Tiling, boxes_of, cells_of, cover_of_boxes
from monai_apps.tiling.selection import select_tiles
from monai_apps.training.cohort import TrainingCohort
from monai_apps.training.tiles import CohortTiles

STORED = Path(__file__).parents[1] / "stored/format1"


@pytest.mark.parametrize("radius_mm", [1.5, 5])
def test_scattered_misses_cost_bap1_hardly_a_tile(radius_mm):
    """At the papers' sizes, with TumorNet right on nine tiles in ten of each class."""
    theirs, ours = (Grid(step=step, cols=int(12_000 / step), rows=int(12_000 / step)) for step in (149.5, 256))
    tumor = shapely.Point(6000, 6000).buffer(1000 * radius_mm)
    truth, wanted = theirs.cover_by_shape(tumor) >= 0.5, ours.cover_by_shape(tumor)
    kept = []
    for seed in range(10):
        found = truth ^ (np.random.default_rng(seed).random(truth.shape) < 0.1)
        masks = (found, without_holes(found, np.ones_like(truth)))
        plain, filled = (ours.cover_by_mask(mask, 149.5, 149.5) > 0.9 for mask in masks)
        kept.append([plain[wanted > 0.9].mean(), filled[wanted > 0.9].mean(), (wanted[filled] < 0.5).mean()])
    before, after, stray = np.mean(kept, axis=0)
    print(f"{radius_mm} mm: {before:.0%} of the tiles kept, then {after:.0%}; {stray:.1%} are not tumour")
    assert (before < 0.7, after > 0.92, stray < 0.02) == (True, True, True)


def test_a_real_gap_an_edge_and_a_lone_tile_stay_as_they_are():
    found = np.zeros((20, 20), bool)
    found[:12, :12], found[3:9, 3:9], found[17, 17] = True, False, True
    filled = without_holes(found, np.ones_like(found))
    assert not filled[4:8, 4:8].any()
    assert np.array_equal(filled[12:], found[12:]) and np.array_equal(filled[:, 12:], found[:, 12:])


def test_beside_glass_a_miss_is_filled_and_a_rim_of_other_tissue_is_not():
    tissue = np.zeros((8, 12), bool)
    tissue[2:], tissue[1, 1:4] = True, True
    found = tissue.copy()
    found[1], found[2, 8] = False, False
    filled = without_holes(found, tissue)
    assert (filled[2].all(), filled[:2].any()) == (True, False)


def test_a_model_on_tumornets_own_grid_scores_the_filled_holes(braf, case, monkeypatch):
    model, slide = load_model(braf), replace(case, annotation=None)
    whole, scorer = model.predict(slide).tiles, model.finder.scorer
    hole = whole.iloc[(whole.col - whole.col.mean()).abs().add((whole.row - whole.row.mean()).abs()).argmin()]

    def missing_one(bag, grid):
        scores = scorer(bag, grid)
        scores.probabilities[(scores.cells == [hole.col, hole.row]).all(1)] = 1, 0
        return scores

    missing_one.folds = []
    monkeypatch.setattr(model.finder, "scorer", missing_one)
    pd.testing.assert_frame_equal(model.predict(slide).tiles, whole, atol=1e-4)


def test_validation_takes_tumornets_tiles_and_training_the_outlines(tiny, tumornet, bap1):
    cohort = TrainingCohort("bap1", str(tiny["manifest"]), tumornet=str(tumornet), folds=2)
    tiles = CohortTiles(cohort, Tiling(64, 32), [TumorRegion(0.9, load_model(tumornet))])
    for role, change in (("val", {"annotation": None}), ("train", {})):
        for own in tiles.in_role(role, 0):
            cells = select_tiles(replace(own.entry, **change).survey(), tiles.tiling, tiles.tile_steps).cells
            assert set(map(tuple, own.tiles[["col", "row"]].to_numpy())) <= set(map(tuple, cells))
            assert len(own.tiles) > 0.9 * len(cells)
    assert set(pd.read_csv(bap1 / "eval/predictions.csv").tumor_from) == {"tumornet"}


@pytest.mark.parametrize(
    ("passed_over", "chosen", "familiar", "outcome"),
    [(0, 70, 500, ""), (4, 70, 500, ""), (12, 70, 500, "check"), (200, 70, 100, None), (60, 12, 2000, None)],
)
def test_unfamiliar_tissue_that_tumornet_passed_over_is_weighed_against_what_it_chose(
    passed_over, chosen, familiar, outcome
):
    tiles = np.repeat([True, False, False], [passed_over, chosen, familiar])
    taken = np.repeat([False, True, False], [passed_over, chosen, familiar])
    objection = objection_to(tiles, taken)
    assert (objection is not None and "outline the tumour" in objection.remedy) == (outcome is None)
    if outcome is not None:
        assert ("check" in str(new_tissue_remark(tiles, taken))) == bool(outcome)


def test_pigment_counts_where_it_is_not_what_tumornet_is_used_to():
    strangeness, pigment = np.array([0.5] * 5 + [0.5, 0.85, 0.85, 1.2]), np.array([0.8] * 5 + [2, 2, 1, 0.8])
    assert is_new_to_tumornet(strangeness, pigment)[5:].tolist() == [False, True, False, True]


def test_no_call_rests_on_what_is_left_beside_a_pigmented_tumour(case, pixels, tmp_path):
    """A stored bundle. The tumour's far half is dark, and its near half is what TumorNet knows."""
    model, tumor = load_model(STORED / "bap1"), case.survey().tumor
    rows, cols = np.indices(pixels.shape[:2])
    dark = shapely.contains_xy(tumor, cols, rows) & (rows > 380)
    pigmented = (pixels * np.exp(-3 * dark[..., None] * np.array([0.35, 0.65, 0.67]))).astype(np.uint8)
    slide = replace(case, slide=write_slide(tmp_path / "a.svs", pigmented), annotation=None)
    prediction = model.predict(slide)
    assert len(prediction.tiles) >= 10
    assert cover_of_boxes(tumor, boxes_of(prediction.tiles)).sum() * 128**2 < 0.7 * tumor.area
    assert (prediction.answer.status, "for TumorNet" in prediction.answer.cause) == ("no_call", True)
    assert model.predict(replace(case, annotation=None)).answer.is_ok


@pytest.mark.parametrize("bundle", ["stored", "new"])
def test_the_distance_between_pieces_changes_nothing(bap1, bundle):
    model = load_model(STORED / "bap1" if bundle == "stored" else bap1)
    encoded = model.score(read_manifest(STORED / "manifest.csv")[0].survey()).bag
    small, scores = (encoded.cells[:, 1:] == encoded.cells[:, 1].max()), []
    for shift in ([0, 1], [0, 2], [7, 0], [156, 0], [-40, -156]):  # 156 tiles are 10 mm.
        moved = replace(encoded, cells=encoded.cells + small * shift + 200)
        scores.append(model.scorer(moved, Grid(step=1, cols=500, rows=500).table(moved.cells)).probabilities)
    assert np.ptp(scores, axis=0).max() < 1e-5


def test_packing_keeps_neighbours_together_and_pieces_apart():
    for seed in range(20):
        cells = torch.tensor(cells_of(np.random.default_rng(seed).random((15, 22)) < 0.1 + seed / 40).copy())
        before, after = (
            torch.cdist(own.float(), own.float(), p=torch.inf) for own in (cells, pack_pieces(cells, cells))
        )
        assert torch.equal(before.clamp(max=2), after.clamp(max=2))


@pytest.mark.parametrize(("chosen", "remarked"), [(range(60, 80), True), (range(25), False)])
def test_pigment_that_looks_familiar_is_remarked_on_where_it_was_passed_over(chosen, remarked):
    strangeness, pigment = np.full(100, 0.6), np.where(np.arange(100) < 30, 1.3, 0.1)
    assert not is_new_to_tumornet(strangeness, pigment).any()
    assert bool(pigment_remark(is_pigmented(strangeness, pigment), np.isin(np.arange(100), chosen))) == remarked
