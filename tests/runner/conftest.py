from pathlib import Path

import pytest

from monai_apps.bundle.loading import load_model

BUNDLES = Path(__file__).parents[1] / "stored/format2/bundles"


@pytest.fixture(scope="package")
def stored_models():
    """Release 0.2.0's bundles are tiny, and need no training."""
    return {name: load_model(BUNDLES / name, "cpu") for name in ("paper", "attention", "imported", "recalibrated")}
