import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import logit
from scipy.stats import spearmanr

from monai_apps.explain.saliency import BASELINES, attribute, log_odds_of, shares
from monai_apps.inference.bundle import load_model
from monai_apps.slides.tiles import TileReader
from monai_apps.transforms.stain import restain


def middle_tile(model, case):
    scored = model.score(case.survey())
    middle = len(scored.scores) // 2
    cells = scored.scores.cells[middle : middle + 1]
    pixels = torch.from_numpy(TileReader(scored.tiles.survey.slide, model.tiling).read(cells)).permute(0, 3, 1, 2)
    forward = log_odds_of(model, scored.bag, cells[0])
    return forward, restain(pixels, scored.tiles.stain)[0], scored.scores.probabilities[middle, 1]


@pytest.mark.parametrize(("name", "baseline"), [("braf", "white"), ("bap1", "black")])
def test_attributions_add_up_to_the_change_in_the_tiles_own_score(request, case, name, baseline):
    model = load_model(request.getfixturevalue(name))
    forward, tile, probability = middle_tile(model.only(next(iter(model.trained.folds), None)), case)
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


def test_a_network_that_looks_only_at_nuclei_has_all_its_attribution_there():
    mask, tile = np.zeros((8, 8), bool), torch.full((3, 8, 8), 155.0)
    mask[2:6, 2:6] = True
    weights = torch.tensor(np.where(mask, 1, 1e-6), dtype=torch.float32)
    found = attribute(lambda tiles: (tiles * weights).sum((1, 2, 3)), tile, 255, 4, 1, 4)
    expected = {"nuclei_attribution": 1, "nuclei_area": 0.25, "nuclei_control": 0.25}
    assert shares(found, np.ones((8, 8)), {"nuclei": mask}) == pytest.approx(expected, abs=1e-4)


def test_the_command_takes_each_slides_extremes(melapath, braf, case, tmp_path):
    assert melapath("explain", case.slide, "--model", braf, "--out", tmp_path, "--tiles", 1, "--steps", 4).status == 0
    table = pd.read_csv(tmp_path / "nuclear_share.csv").query("baseline == 'white'")
    scores = pd.read_csv(braf / "eval" / case.slide_id / "braf_tiles.csv").probability
    assert table.probability.tolist() == pytest.approx([scores.max(), scores.min()], abs=1e-4)
    assert table.nuclei_attribution.iloc[0] > table.nuclei_area.iloc[0] > 0.05
    assert (tmp_path / case.slide_id / "braf_saliency.png").is_file()
