"""Write the bundles that hold a format to its version: python tests/stored/make.py. Never rewrite an old format's."""

import shutil
import tempfile
from contextlib import chdir
from pathlib import Path

import pandas as pd
import timm

from monai_apps.cohort.manifest import read_manifest
from monai_apps.demo.cohort import generate_cohort
from monai_apps.inference.batch import predict
from monai_apps.inference.bundle import load_model
from monai_apps.stored.sharing import copy_shareable
from monai_apps.stored.trained import FORMAT_VERSION
from monai_apps.training.fuse import fuse
from monai_apps.training.launch import train

folder = Path(__file__).absolute().with_name(f"format{FORMAT_VERSION}")
folder.mkdir()
with tempfile.TemporaryDirectory() as work, chdir(work):
    manifest = generate_cohort(Path("cohort"), {"train": 8, "val": 8, "test": 4}, (512, 384))
    table = pd.read_csv(manifest)
    table.assign(age=40 + 20 * (table.braf == "wildtype") + table.index).to_csv(manifest, index=False)
    narrow = {"channels": [8] * 4, "stem_width": 8, "stem_type": "deep"}
    common = {"manifest": str(manifest), "tile_um": 64, "tile_px": 32, "epochs": 8}
    tiles = {"backbone": "resnet10t", "pretrained": False, "learning_rate": 0.01}
    tiles |= {f"network_def#{key}": value for key, value in narrow.items()}
    train("tumornet", ["quick"], common | tiles | {"output_dir": "tumornet"})
    biomarker = common | {"tumornet": "tumornet", "error_rate": 0.25, "tumor_cover": 0.5}
    settings = {"output_dir": "bap1", "folds": 2, "head_def#channels": [4, 8], "stain_normalization": True}
    train("bap1", ["quick"], biomarker | tiles | settings)
    timm.models.save_for_hf(
        timm.create_model("resnet10t", **narrow), "encoder", model_args=narrow, safe_serialization=True
    )
    train("braf", ["foundation"], biomarker | {"output_dir": "image", "backbone": "encoder"})
    fuse(Path("image"), read_manifest(manifest), ["age", "site"], ["area_um2"], Path("braf"), independent=False)

    for model in ("bap1", "braf"):
        copy_shareable(Path(model), folder / model)
    shutil.copy(manifest.parent / table.slide.iloc[-1], folder / "slide.tif")
    (folder / "manifest.csv").write_text("slide,age,site\nslide.tif,58,scanner B\n")
    models = [load_model(folder / name, "cpu") for name in ("bap1/models/tumornet", "bap1", "braf")]
    predict(read_manifest(folder / "manifest.csv"), models, Path("results"))
    for file in (Path("results/predictions.csv"), *Path("results/slide").glob("*_tiles.csv")):
        shutil.copy(file, folder)
    for config in folder.rglob("train.yaml"):
        config.unlink()
