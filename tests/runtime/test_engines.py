"""Which device and engine run a model. The GPUs here are mocks."""

import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch

from builders import write_slide
from monai_apps.base.errors import UserError
from monai_apps.bundle.loading import load_model
from monai_apps.cohort.entry import SlideEntry
from monai_apps.networks import TileClassifier
from monai_apps.runtime import devices, engines, openvino_engine
from monai_apps.runtime.encoder import TileEncoder
from monai_apps.runtime.openvino_engine import has_bfloat16
from monai_apps.tiling.grid import Tiling
from monai_apps.tiling.selection import select_tiles


@pytest.fixture(scope="module")
def converting(once, fit, tiny):
    return once("converting", lambda out: fit("tumornet", out, **tiny | {"tile_px": 128}, max_steps=1))


def tile_probabilities(model, slide):
    return model.predict(SlideEntry(slide=slide, slide_id="skin")).tiles.probability


@pytest.fixture(scope="module")
def expected(converting, skin):
    """The tiles' probabilities in plain float32."""
    return tile_probabilities(load_model(converting, "cpu", plain=True), skin)


def test_openvino_scores_real_tissue_as_torch_does_and_leaves_gradients_to_it(converting, skin, expected):
    plain, fast = (load_model(converting, "cpu", plain=plain) for plain in (True, False))
    assert (plain.encoder.engine.openvino, fast.encoder.engine.openvino) == (False, True)
    assert (fast.encoder.engine.precision == torch.bfloat16) == has_bfloat16()
    found = tile_probabilities(fast, skin)
    assert len(found) > 128 and expected.std() > 1e-4
    assert found.mean() == pytest.approx(expected.mean(), abs=0.001) and found.corr(expected) > 0.99
    assert fast.encoder.outputs(fast.encoder.networks[0], torch.rand(1, 3, 128, 128))[0].requires_grad


def test_folds_under_a_u_net_take_the_fast_engine_too(fit, tiny, pixels, tmp_path):
    root = fit("bap1", tmp_path / "bundle", **tiny | {"tile_px": 128, "tile_um": 96}, folds=2, max_steps=1)
    plain, fast = (load_model(root, "cpu", plain=plain) for plain in (True, False))
    assert fast.encoder.engine.openvino
    slide = write_slide(tmp_path / "a.svs", np.tile(pixels[::2, ::2], (4, 3, 1)), 1)
    tiles = select_tiles(SlideEntry(slide=slide, slide_id="a").survey(), fast.tiling, [])
    bags = [model.encoder.encode(tiles) for model in (plain, fast, fast.for_fold(1))]
    expected, found = (fast.scorer(bag, tiles.grid.table(bag.cells)).mean() for bag in bags[:2])
    assert len(tiles.cells) > 128 and found == pytest.approx(expected, abs=0.005)
    assert bags[2].logits[:, 0].numpy() == pytest.approx(bags[0].logits[:, 1].numpy(), abs=0.05)


def test_openvino_cannot_report_its_use(converting):
    load_model(converting, "cpu")
    assert sys.modules["openvino_telemetry"] is None


def with_error(monkeypatch, errors):
    """Engines whose first logit is wrong by what `errors` gives for their precision and a tile's mean."""
    compile_model = openvino_engine.compile_model

    def wrong(model, precision):
        engine = compile_model(model, torch.float32)
        return lambda tiles: (
            engine(tiles) + errors.get(precision, lambda mean: 0)(tiles.mean((1, 2, 3))[:, None]) * torch.tensor([1, 0])
        )

    monkeypatch.setattr(openvino_engine, "compile_model", wrong)
    monkeypatch.setattr(engines, "has_bfloat16", lambda: True)


@pytest.mark.parametrize(
    ("errors", "used"),
    [
        ({torch.bfloat16: lambda mean: 0.3 * (1e3 * mean).sin()}, "float32 under OpenVINO"),
        ({torch.bfloat16: lambda mean: torch.nan}, "float32 under OpenVINO"),
        ({torch.bfloat16: lambda mean: 0, torch.float32: lambda mean: 0.03}, "float32 under torch"),
    ],
)
def test_an_engine_that_disagrees_is_not_used_and_the_run_says_so(converting, monkeypatch, capsys, errors, used):
    with_error(monkeypatch, errors)
    encoder = load_model(converting, "cpu").encoder
    assert (str(encoder.engine), len(encoder.rejected)) == (f"{used} on cpu", len(errors))
    assert f"runs in {used} on cpu, and not in" in capsys.readouterr().err


def test_what_bfloat16_adds_to_every_tile_is_taken_off_again(converting, skin, expected, monkeypatch):
    with_error(monkeypatch, {torch.bfloat16: lambda mean: 0.1})
    fast = load_model(converting, "cpu")
    assert fast.encoder.engine.precision == torch.bfloat16
    found = tile_probabilities(fast, skin)
    assert found.to_numpy() == pytest.approx(expected.to_numpy(), abs=1e-4)


def test_a_slide_on_which_bfloat16_is_erratic_is_scored_in_float32(converting, skin, expected, monkeypatch):
    with_error(monkeypatch, errors := {})
    fast = load_model(converting, "cpu")
    errors[torch.bfloat16] = lambda mean: (1e3 * mean).sin()
    found = tile_probabilities(fast, skin)
    assert found.to_numpy() == pytest.approx(expected.to_numpy(), abs=1e-4)


@pytest.mark.parametrize("fault", [lambda maps: maps * float(maps.mean()), torch.special.bessel_j0])
def test_a_network_that_converts_wrongly_or_not_at_all_stays_with_torch(fault):
    torch.manual_seed(0)
    network = TileClassifier("test_resnet").eval()
    network.backbone.conv1.register_forward_pre_hook(lambda _, inputs: 100 * fault(inputs[0]))
    assert TileEncoder(network, Tiling(64, 128), "cpu", lambda tiles: tiles / 255).engine == engines.REFERENCE


def no_kernel(*_, **__):
    raise RuntimeError("CUDA error: no kernel image is available for execution on the device")


def old_driver():
    warnings.warn("CUDA initialization: The NVIDIA driver on your system is too old", stacklevel=1)
    return False


@pytest.fixture(params=[(lambda: True, "no kernel image"), (old_driver, "driver on your system is too old")])
def bad_gpu(request, monkeypatch):
    available, words = request.param
    ones = torch.ones
    monkeypatch.setattr(torch.cuda, "is_available", available)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", lambda *shape, **how: (no_kernel if "device" in how else ones)(*shape, **how))
    for name in ("CUDA_VISIBLE_DEVICES", "MELAPATH_DEVICE"):
        monkeypatch.delenv(name, raising=False)
    for cached in (caches := (devices.gpu_problem, devices.say_once)):
        cached.cache_clear()
    yield words
    for cached in caches:
        cached.cache_clear()


def test_a_gpu_that_cannot_be_used_is_named_and_refused_if_asked_for(bad_gpu, capsys, melapath):
    assert devices.default_device() == torch.device("cpu")
    assert bad_gpu in capsys.readouterr().err
    with pytest.raises(UserError, match=f"{bad_gpu}.*--device cpu"):
        devices.usable_device("cuda")
    result = melapath("doctor")
    assert result.status == 1 and "PROBLEM: cannot be used" in result.out


def test_the_doctor_runs_a_model_and_a_wrong_device_is_refused(melapath, converting, case, tmp_path, monkeypatch):
    monkeypatch.setenv("MELAPATH_DEVICE", "")
    result = melapath("doctor", "--model", converting, "--device", "cpu")
    assert (result.status, result.out.count("read by")) == (0, 3)
    assert all(words in result.out for words in ("under OpenVINO on cpu; it moves", "tiles a second", "GB of memory"))
    for device, words in (("gpu", "cuda:N"), ("cuda:99", "cannot be used")):
        result = melapath("predict", case.slide, "--model", converting, "--out", tmp_path, "--device", device)
        assert result.status == 2 and words in result.err


FAILING_RANK = """
import sys, time
import torch.distributed as dist
from monai_apps.runtime import ranks

dist.is_initialized = lambda: True
dist.destroy_process_group = lambda: time.sleep(600)  # As under NCCL, while another rank has not come to it.
with ranks.together():
    pass
with ranks.together():
    sys.exit(3)
"""


def test_a_rank_that_fails_exits_without_waiting_for_the_others():
    assert subprocess.run([sys.executable, "-c", FAILING_RANK], timeout=120, check=False).returncode == 3
