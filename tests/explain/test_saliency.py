import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import logit
from scipy.stats import spearmanr

from monai_apps.bundle.loading import load_model
from monai_apps.cohort.manifest import read_manifest
from monai_apps.explain.attribution import BASELINES, attribute, log_odds_function, shares_on_objects
from monai_apps.explain.evidence import evidence_map
from monai_apps.explain.saliency_sheet import evidence_colours
from monai_apps.tiling.reader import TileReader
from monai_apps.transforms.stain import restain


def middle_tile(model, case):
    scored = model.score(case.survey())
    middle = len(scored.scores) // 2
    cells = scored.scores.cells[middle : middle + 1]
    pixels = torch.from_numpy(TileReader(scored.tiles.survey.slide, model.tiling).read(cells)).permute(0, 3, 1, 2)
    forward = log_odds_function(model, scored.bag, cells[0])
    return forward, restain(pixels, scored.tiles.stain)[0], scored.scores.probabilities[middle, 1]


@pytest.mark.parametrize(("name", "baseline"), [("braf", "white"), ("bap1", "black")])
def test_attributions_add_up_to_the_change_in_the_tiles_own_score(request, case, name, baseline):
    model = load_model(request.getfixturevalue(name))
    forward, tile, probability = middle_tile(model.for_fold(next(iter(model.trained.folds), None)), case)
    start, end = forward(torch.stack([torch.full(tile.shape, BASELINES[baseline]), tile.float()])).tolist()
    assert end == pytest.approx(logit(probability), rel=0.02, abs=0.01)
    assert attribute(forward, tile, BASELINES[baseline], 600, 1, 100).sum() == pytest.approx(
        end - start, rel=0.05, abs=0.05
    )


def test_random_weights_give_another_map(braf, case):
    model = load_model(braf)
    forward, tile, _ = middle_tile(model, case)
    trained, again = (attribute(forward, tile, 255, 12, 2, 12) for _ in range(2))
    for parameter in model.encoder.networks[0].parameters():
        parameter.data = parameter.data.flatten()[torch.randperm(parameter.numel())].view(parameter.shape)
    assert np.array_equal(trained, again)
    assert abs(spearmanr(trained.ravel(), attribute(forward, tile, 255, 12, 2, 12).ravel()).statistic) < 0.3


def half_tiles(model, case):
    """The bluest, which have the most nuclei, come last. A tile's score would not do: one half may earn it alone."""
    scored = model.score(case.survey())
    tiles = torch.from_numpy(TileReader(scored.tiles.survey.slide, model.tiling).read(scored.scores.cells))
    halves = tiles.permute(0, 3, 1, 2)[..., : model.tiling.tile_px // 2]
    return halves[(halves[:, 2].float() - halves[:, 0]).mean((1, 2)).argsort()]


@pytest.mark.parametrize("name", ["tumornet", "bap1"])
def test_evidence_points_the_planted_way_and_vanishes_with_random_weights(request, cohort, case, name):
    """The left half is tumour with crowded nuclei. The right is other tissue or, for BAP1, a tumour without them."""
    model = load_model(request.getfixturevalue(name), plain=True)
    other = next(
        one for one in read_manifest(cohort)[16:] if one.labels["bap1"] == "retained" and one.site == case.site
    )
    half = model.tiling.tile_px // 2
    tiles = torch.cat([half_tiles(model, case)[-6:], half_tiles(model, other)[:6]], -1)

    def mean_map(tiles, finding=1):
        """A third of so small a tile holds about one nucleus, so a single tile may not show how crowded they are."""
        return np.mean([evidence_map(model, tile, finding) for tile in tiles], 0)

    found, mirrored = mean_map(tiles), mean_map(tiles.flip(-1))
    assert min(found[:, : half // 2].mean(), mirrored[:, -half // 2 :].mean()) > 0.5
    assert max(found[:, -half // 2 :].mean(), mirrored[:, : half // 2].mean()) < -0.5
    assert name == "tumornet" or mean_map(tiles, 0) == pytest.approx(-found, abs=1e-4)
    red, _, blue, opacity = np.moveaxis(evidence_colours(found), -1, 0)
    assert ((red > blue) == (found > 0)).all() and opacity.max() > 0.25

    torch.manual_seed(0)
    for module in (one for network in model.encoder.networks for one in network.modules()):
        getattr(module, "reset_parameters", lambda: None)()
    assert np.ptp(mean_map(tiles)) < 0.02 * np.ptp(found)


def test_a_frozen_encoders_evidence_is_its_heads_score(frozen):
    model, tile = load_model(frozen), torch.tensor([200, 120, 180], dtype=torch.uint8)[:, None, None].expand(3, 28, 28)
    bag = model.encoder.encode_batch(np.zeros((1, 2), int), tile[None])
    with torch.no_grad():
        logits = [head.tile_outputs(torch.zeros(1, 2), bag.features[:, 0])[0].diff() for head in model.scorer.heads]
    assert evidence_map(model, tile, 1) == pytest.approx(np.mean(logits), abs=1e-3)


def test_a_network_that_looks_only_at_nuclei_has_all_its_attribution_there():
    mask, tile = np.zeros((8, 8), bool), torch.full((3, 8, 8), 155.0)
    mask[2:6, 2:6] = True
    weights = torch.tensor(np.where(mask, 1, 1e-6), dtype=torch.float32)
    found = attribute(lambda tiles: (tiles * weights).sum((1, 2, 3)), tile, 255, 4, 1, 4)
    expected = {"nuclei_attribution": 1, "nuclei_area": 0.25, "nuclei_control": 0.25}
    assert shares_on_objects(found, np.ones((8, 8)), {"nuclei": mask}) == pytest.approx(expected, abs=1e-4)


def test_the_command_takes_each_slides_extremes(melapath, braf, case, tmp_path):
    assert melapath("explain", case.slide, "--model", braf, "--out", tmp_path, "--tiles", 1, "--steps", 4).status == 0
    table = pd.read_csv(tmp_path / "nuclear_share.csv").query("baseline == 'white'")
    scores = pd.read_csv(braf / "eval" / case.slide_id / "braf_tiles.csv").probability
    assert table.probability.tolist() == pytest.approx([scores.max(), scores.min()], abs=1e-4)
    assert table.nuclei_attribution.iloc[0] > table.nuclei_area.iloc[0] > 0.05
    assert (tmp_path / case.slide_id / "braf_saliency.png").is_file()
