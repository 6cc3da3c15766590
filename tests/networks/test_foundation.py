import json
import shutil

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import timm
import torch
import transformers

from monai_apps.features.store import StoredBag
from monai_apps.networks import AttentionPool, FrozenEncoder, load_encoder
from monai_apps.networks.foundation import create_timm
from monai_apps.networks.presets import PRESETS
from monai_apps.runtime.encoder import TileEncoder
from monai_apps.training.features import padded

IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
TILES = torch.rand(2, 3, 28, 28, generator=torch.Generator().manual_seed(0))


def scaled(mean, std):
    return (TILES - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1)


def rebuilt(encoder):
    copy = FrozenEncoder(encoder.description, encoder.tile_px)
    copy.load_state_dict(encoder.state_dict())
    return copy


def test_midnight_joins_the_class_token_and_the_mean_of_the_patches(tmp_path):
    config = transformers.Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, use_swiglu_ffn=True)
    published = transformers.Dinov2Model(config).eval()
    published.save_pretrained(tmp_path / "midnight")
    tokens = published(scaled([0.5] * 3, [0.5] * 3)).last_hidden_state
    for encoder in (
        load_encoder("midnight", 28, str(tmp_path / "midnight")),
        load_encoder(str(tmp_path / "midnight"), 28),
    ):
        assert torch.allclose(rebuilt(encoder)(TILES), torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1), atol=1e-5)
        assert str(tmp_path) not in encoder.description


def test_h_optimus_has_its_own_normalisation(tmp_path):
    size = {"img_size": 28, "embed_dim": 48, "depth": 1, "num_heads": 2}
    published = timm.create_model("vit_giant_patch14_reg4_dinov2", init_values=1e-5, **size).eval()
    timm.models.save_for_hf(published, tmp_path, model_args=size, safe_serialization=True)
    expected = published(scaled([0.707223, 0.578729, 0.703617], [0.211883, 0.230117, 0.177517]))
    assert torch.allclose(rebuilt(load_encoder("H-optimus-0", 28, str(tmp_path)))(TILES), expected, atol=1e-5)


def test_virchow2_joins_the_class_token_and_the_mean_of_the_patches_without_registers(tmp_path):
    size = {"img_size": 28, "embed_dim": 48, "depth": 1, "num_heads": 2, "reg_tokens": 4, "global_pool": ""}
    layers = {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": torch.nn.SiLU}
    published = timm.create_model("vit_huge_patch14_224", **size, **layers, num_classes=0).eval()
    config = {"architecture": "vit_huge_patch14_224", "model_args": size, "pretrained_cfg": published.pretrained_cfg}
    (tmp_path / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(published.state_dict(), tmp_path / "model.safetensors")
    tokens, encoder = published(scaled(*IMAGENET)), rebuilt(load_encoder("virchow2", 28, str(tmp_path)))
    assert encoder.num_features == 96
    assert torch.allclose(encoder(TILES), torch.cat([tokens[:, 0], tokens[:, 5:].mean(1)], 1), atol=1e-5)


def test_uni2_has_the_published_size():
    with torch.device("meta"):
        network = create_timm("vit_giant_patch14_224", PRESETS["uni2"].options)
    assert round(sum(weights.numel() for weights in network.parameters()) / 1e6) == 681


def test_an_encoder_with_no_class_token_gives_the_mean_of_its_tokens(tmp_path):
    published = transformers.SwinModel(
        transformers.SwinConfig(image_size=28, embed_dim=8, depths=[1], num_heads=[1])
    ).eval()
    published.save_pretrained(tmp_path)
    transformers.ViTImageProcessor().save_pretrained(tmp_path)
    expected = published(scaled([0.5] * 3, [0.5] * 3)).pooler_output
    assert torch.allclose(rebuilt(load_encoder(str(tmp_path), 28))(TILES), expected, atol=1e-5)


def test_a_slide_scores_the_same_in_a_batch_as_alone():
    head, bags = AttentionPool(8).eval(), [torch.randn(tiles, 8) for tiles in (1, 7, 30)]
    batch = padded([{"slide_id": "", "label": 0, "image": bag} for bag in bags])["image"]
    assert torch.allclose(head(batch), torch.cat([head(bag[None]) for bag in bags]), atol=1e-6)


def test_attention_finds_the_few_tiles_that_carry_the_label():
    torch.manual_seed(0)
    head, bags, labels = AttentionPool(8, dropout=0), torch.randn(128, 30, 8), torch.arange(128) % 2
    bags[:, :2, 0], bags[:, :2, 1] = 5, 6.0 * labels[:, None] - 3
    optimizer = torch.optim.Adam(head.parameters(), 0.003)
    for _ in range(80):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(head(bags[:96]), labels[:96]).backward()
        optimizer.step()
    assert (head.eval()(bags[96:]).argmax(1) == labels[96:]).all()
    logits, attention = head.tile_outputs(torch.zeros(30, 2), bags[-1])
    assert attention[:2].sum() > attention[2:].sum()
    assert (attention * logits.softmax(1)[:, 1]).mean().item() == pytest.approx(
        head(bags[-1:])[0, 1].exp().item(), abs=1e-5
    )


def test_dinov2_trains_once_per_tile_and_predicts_offline(fit, melapath, edited, case, tumornet, tmp_path, monkeypatch):
    encoded, encode = [], TileEncoder.encode_batch
    monkeypatch.setattr(
        TileEncoder, "encode_batch", lambda self, *args: encoded.append(len(args[0])) or encode(self, *args)
    )
    manifest = edited(lambda table: table.drop(index=[*range(8, 12), *range(16, 20)]))
    settings = {
        "backbone": "facebook/dinov2-small",
        "tile_px": 28,
        "feature_cache": tmp_path / "features",
        "manifest": manifest,
    }
    braf = fit("braf", overlays=["foundation"], epochs=8, **settings)
    first, cached = sum(encoded), [len(StoredBag.find(file)) for file in (tmp_path / "features").glob("*/*")]
    assert (len(cached), sum(cached)) == (16, first)
    # BAP1 takes only some of BRAF's tiles.
    bap1 = fit("bap1", overlays=["foundation"], epochs=8, head="unet", folds=2, **settings)
    assert sum(encoded) == first
    for bundle in (braf, bap1):
        assert pd.read_csv(bundle / "eval/metrics.csv").query("level == 'tile' and split == 'test'").auc.iloc[0] > 0.75

    moved = shutil.copytree(braf, tmp_path / "moved", ignore=shutil.ignore_patterns("eval"))
    monkeypatch.setattr(transformers.AutoModel, "from_pretrained", None)
    last = edited(lambda table: table[-1:], "last.csv")
    assert melapath("predict", last, "--model", moved, "--model", bap1, "--out", tmp_path / "out").status == 0
    folder = tmp_path / "out" / case.slide_id
    tiles, score = pd.read_csv(folder / "braf_tiles.csv"), pd.read_csv(tmp_path / "out/predictions.csv").score[0]
    assert score == pytest.approx(np.average(tiles.probability, weights=tiles.attention), abs=1e-6)
    assert score == pytest.approx(pd.read_csv(braf / "eval/predictions.csv").score.iloc[-1], abs=1e-4)
    assert (folder / "braf_attention.png").is_file()
    assert (
        melapath(
            "explain", last, "--model", moved, "--out", tmp_path, "--tiles", 1, "--steps", 2, "--samples", 1
        ).status
        == 0
    )
    assert melapath("package", "--model", moved, "--model", tumornet, "--out", tmp_path / "p", "--no-image").status == 0
    assert "\ntransformers==" in (tmp_path / "p/app/requirements.txt").read_text()
    assert json.loads((moved / "docs/summary.json").read_text())["backbone"] == "dinov2-small"
