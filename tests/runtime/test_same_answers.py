"""Speed changes no answer. Each test runs on the CPU, and again on CUDA where there is a GPU."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from monai_apps.bundle.loading import load_model
from monai_apps.cohort.entry import SlideEntry
from monai_apps.cohort.manifest import read_manifest
from monai_apps.networks import TileLoss
from monai_apps.pipeline.batch import predict
from monai_apps.runtime.encoder import TileEncoder
from monai_apps.runtime.feeding import full_batches
from monai_apps.tiling.grid import Tiling
from monai_apps.transforms import RandColorJitter, RandResizedCrop, RandStain

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["tumornet", "braf", "bap1"])
def test_the_fast_engines_stay_near_plain_float32_on_real_tissue(request, reference, skin, name, device):
    case, root = SlideEntry(slide=skin, slide_id="skin"), request.getfixturevalue(name)
    routes = [{"device": "cpu", "plain": True}, {"device": device}]
    plain, fast = (load_model(root, **route).predict(case).tiles for route in routes)
    assert len(plain) >= 10
    assert fast.probability.mean() == pytest.approx(plain.probability.mean(), abs=0.005)


@given(st.lists(st.integers(0, 9), max_size=6), st.integers(1, 7))
def test_batches_are_full_and_lose_nothing(sizes, size):
    blocks = [(part, part) for part in np.split(np.arange(sum(sizes)), np.cumsum(sizes, dtype=int))]
    batches = [np.concatenate([cells for cells, _ in batch]).tolist() for batch in full_batches(blocks, lambda: size)]
    assert batches == [list(range(sum(sizes)))[start : start + size] for start in range(0, sum(sizes), size)]


def test_tumornet_runs_once_on_a_slide_however_many_models_need_it(tumornet, braf, bap1, case, monkeypatch):
    sources, encode = [], TileEncoder.encode
    monkeypatch.setattr(TileEncoder, "encode", lambda self, tiles: sources.append(tiles.source) or encode(self, tiles))
    predict([replace(case, annotation=None)], [load_model(root) for root in (braf, tumornet, bap1)], None)
    assert sources == ["tissue", "tumornet", "tumornet"]


def test_a_batch_that_does_not_fit_is_halved():
    class Small(torch.nn.Module):
        def forward(self, tiles):
            if len(tiles) > 3:
                raise torch.OutOfMemoryError
            return tiles[:, :2, 0, 0]

    encoder, tiles = (
        TileEncoder(Small(), Tiling(64, 16), "cpu", torch.Tensor.float),
        torch.randint(256, (10, 3, 16, 16)),
    )
    assert torch.equal(encoder.encode_batch(np.zeros((10, 2)), tiles).logits[:, 0], tiles[:, :2, 0, 0].float())
    assert encoder.batch_size <= 3


@needs_gpu
@pytest.mark.parametrize("transform", [RandColorJitter(0.4, 0.4, 0.1, 0.4), RandResizedCrop(), RandStain(0.5)])
def test_augmentation_on_the_gpu_is_the_cpus(transform):
    tiles = torch.rand(8, 3, 32, 32)
    on_cpu, on_gpu = (transform.set_random_state(0)(tiles.to(device)).cpu() for device in ("cpu", "cuda"))
    assert torch.allclose(on_cpu, on_gpu, atol=1e-2)


@needs_gpu
def test_training_takes_the_gpu_in_mixed_precision(fit, tiny, monkeypatch):
    seen, forward = set(), TileLoss.forward
    monkeypatch.setattr(
        TileLoss,
        "forward",
        lambda self, out, labels: seen.add((out.device.type, out.dtype)) or forward(self, out, labels),
    )
    fit("braf", **tiny, max_steps=2)
    assert seen == {("cuda", torch.float16)}


@needs_gpu
def test_slides_that_share_the_gpu_keep_their_own_tiles(braf, tumornet, cohort, tmp_path):
    cases = [replace(case, annotation=None, mpp=0.52) for case in read_manifest(cohort)[-8:]]
    for device in ("cpu", "cuda"):
        predict(cases, [load_model(root, device) for root in (tumornet, braf)], tmp_path / device)
    for case in cases:
        plain, fast = (pd.read_csv(tmp_path / name / case.slide_id / "tumornet_tiles.csv") for name in ("cpu", "cuda"))
        assert fast.probability.to_numpy() == pytest.approx(plain.probability.to_numpy(), abs=0.03)
    plain, fast = (
        pd.read_csv(tmp_path / name / "predictions.csv").query("model == 'braf'") for name in ("cpu", "cuda")
    )
    assert fast.score.to_numpy() == pytest.approx(plain.score.to_numpy(), abs=0.005, nan_ok=True)
