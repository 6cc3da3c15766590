#!/usr/bin/env bash
# Every shipped experiment, end to end, at a size that takes minutes. Usage: benchmarks/experiments.sh OUT
set -euo pipefail
out="${1:?give a folder to write into}"

python - "$out" <<'PYTHON'
import sys
from pathlib import Path

import pandas as pd

from monai_apps.demo.cohort import generate_cohort

# Large enough for ten whole tumour tiles at 5x.
manifest = generate_cohort(Path(sys.argv[1]) / "cohort", {"train": 8, "val": 2, "test": 6}, (3700, 3100))
table = pd.read_csv(manifest)
external = [10, 13, 14, 15]  # Leaves both classes of both labels among the test patients.
table.drop(index=external).to_csv(manifest.with_name("own.csv"), index=False)
table.loc[external].to_csv(manifest.with_name("external.csv"), index=False)
PYTHON

small=(--manifest "$out/cohort/own.csv" --overlay quick --set max_steps=3 --set val_tiles_per_slide=16)
for name in tumornet braf-selection braf-cohort-size braf-transfer; do
    melapath experiment "$name" --out "$out/$name" "${small[@]}" --set tile_px=32
done
melapath experiment braf-external --out "$out/braf-external" "${small[@]}" --set tile_px=32 \
    --external "$out/cohort/external.csv"
melapath experiment braf-architectures --out "$out/braf-architectures" "${small[@]}" --set tile_px=75 --set tile_um=400
melapath experiment bap1 --out "$out/bap1" "${small[@]}" --set tile_px=40 --set folds=3
