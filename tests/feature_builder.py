"""Files of features, in the layouts that the tools' own sources write, and cohorts with a planted signal."""

import h5py
import numpy as np
import pandas as pd
import torch

WIDTH = 24
OFFSETS = np.random.default_rng(0).normal(0, 3, WIDTH)


def write_trident(path, features, corners, side=128, encoder="uni_v2", patch_size=128, **coords):
    with h5py.File(path, "w") as file:
        file.create_dataset("features", data=features, chunks=(1, features.shape[1]))
        file["features"].attrs.update(name=path.stem, savetodir=f"job/20x_128px_0px_overlap/features_{encoder}")
        file["coords"] = np.asarray(corners, np.int64)
        file["coords"].attrs.update(patch_size=patch_size, patch_size_level0=side, target_magnification=20, **coords)
    return path


def write_stamp(path, features, corners, mpp=0.5, side=128, encoder="uni2-1a2b3c4d"):
    with h5py.File(path, "w") as file:
        file["feats"], file["coords"] = features.astype(np.float16), np.asarray(corners) * mpp
        file.attrs.update(
            extractor=encoder, unit="um", tile_size_um=side * mpp, tile_size_px=224, stamp_version="2.3.0"
        )
    return path


def write_clam(path, features, corners):
    with h5py.File(path, "w") as file:
        file["features"], file["coords"] = features, np.asarray(corners, np.int32)
    return path


def write_pt(path, features, corners=None):
    torch.save(torch.from_numpy(features), path)
    return path


def write_npy(path, features, corners=None):
    np.save(path, features)
    return path


WRITERS = {
    "trident.h5": write_trident,
    "stamp.h5": write_stamp,
    "clam.h5": write_clam,
    "a.pt": write_pt,
    "b.npy": write_npy,
}


def bag(random, label, tiles=12, strength=2.5):
    """The first third of the tiles are tumour, which feature 0 marks. Feature `1 + label` is high in those alone."""
    features = random.normal(size=(tiles, WIDTH))
    features[: -(-tiles // 3), 0] += 3
    features[: -(-tiles // 3), 1 + label] += strength
    return (features + OFFSETS).astype(np.float16).astype(np.float32)


def grid(tiles, side=128, origin=(0, 0), across=4):
    return [(origin[0] + side * (n % across), origin[1] + side * (n // across)) for n in range(tiles)]


def feature_cohort(folder, patients=60, classes=("wildtype", "mutant"), strength=2.5, seed=0):
    """Every fifth patient has two slides. Those of the second class progress sooner."""
    random, rows = np.random.default_rng(seed), []
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(patients):
        label, name = number % len(classes), f"P{seed}-{number:03}"
        about = {"patient": name, "nras": classes[label], "site": "ABCDE"[number // 3 % 5], "age": 30 + number}
        about |= {"days": round(random.exponential(1000 / (1 + 5 * (label == 1)))) + 1, "event": int(number % 7 > 0)}
        for slide in range(1 + (number % 5 == 0)):
            features = bag(random, label, tiles := int(random.integers(3, 30)), strength)
            rows.append({"features": write_trident(folder / f"{name}-{slide}.h5", features, grid(tiles))} | about)
    pd.DataFrame(rows).to_csv(folder / "cohort.csv", index=False)
    return folder / "cohort.csv"
