import pytest
import timm
import torch
from monai.bundle import ConfigParser, verify_net_in_out

from monai_apps.inference.stored import recipe_folder, trained_part
from monai_apps.training.launch import config_files
from monai_apps.training.settings import recipe

MODELS = ["tumornet", "bap1", "braf"]


def parsed(model, *overlays):
    parser = ConfigParser()
    parser.read_config(config_files(model, overlays))
    parser["pretrained"] = False
    return parser


@pytest.mark.parametrize("model", MODELS)
def test_monai_verifies_the_network(model):
    configs = recipe_folder(model) / "configs"
    files = {"meta_file": str(configs / "metadata.json"), "config_file": str(configs / "inference.yaml")}
    verify_net_in_out("network_def", device="cpu", **files)
    assert (recipe_folder(model) / "docs/README.md").is_file()


@pytest.mark.parametrize("model", MODELS)
def test_standard_ids(model):
    training, inference = ConfigParser(recipe(model)), recipe(model, "inference.yaml")
    common = {"bundle_root", "device", "dataset_dir"}
    assert all(key in training for key in (*common, "train#trainer", "train#dataset", "train#inferer"))
    assert common | {"dataset", "evaluator", "network_def", "inferer"} <= set(inference)
    assert trained_part(inference) == trained_part(recipe(model))


@pytest.mark.parametrize(("model", "batch"), [("tumornet", 400), ("braf", 160)])
def test_the_braf_papers_recipe(model, batch):
    parser = parsed(model)
    optimizer = parser.get_parsed_content("optimizer")
    assert isinstance(optimizer, timm.optim.RMSpropTF)
    assert [optimizer.defaults[key] for key in ("lr", "alpha", "momentum", "eps")] == [0.1, 0.9, 0.9, 1]
    assert parser.get_parsed_content("network").auxiliary_head
    assert (parser["batch_size"], parser["tile_um"], parser["tile_px"]) == (batch, 149.5, 299)


def test_the_bap1_papers_recipe():
    parser = parsed("bap1")
    assert parser.get_parsed_content("preprocessing")(torch.zeros(1, 3, 256, 256)).shape[-1] == 224
    assert parser.get_parsed_content("region#network")(torch.zeros(1, 512, 3, 3)).shape == (1, 2, 3, 3)
    assert (parser["folds"], parser["tumor_cover"], parser["tile_um"]) == (5, 0.9, 256)


@pytest.mark.parametrize("overlay", ["vgg16", "resnet18"])
def test_pathcnns_networks_are_leaky(overlay):
    network = parsed("braf", overlay).get_parsed_content("network_def")
    kinds = {type(module) for module in network.modules()}
    assert network.name.startswith(overlay)
    assert torch.nn.LeakyReLU in kinds
    assert torch.nn.ReLU not in kinds
