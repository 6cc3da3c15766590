"""A released model keeps its version, under which its results are stored. This needs no torch."""

import json
from pathlib import Path

import pytest

from monai_apps.bundle.trained import METADATA, Trained, read_trained

STORED = Path(__file__).parent
# As commit 2c23a9f, release 0.2.0, computes them.
IDENTITIES = {
    "format1/bap1": "abea473ad60ac6fb",
    "format1/bap1/models/tumornet": "7e02c805d87774f0",
    "format1/braf": "4e5a192e0bc6a7db",
    "format2/bundles/attention": "8f48fe00fc2f0d25",
    "format2/bundles/fused": "d6c41cce98cd92a1",
    "format2/bundles/imported": "c3eb61cd82083acb",
    "format2/bundles/paper": "9a4dc85ca3da7ae3",
    "format2/bundles/recalibrated": "df7c009c1f39070f",
    "format2/bundles/screen": "49136e44a6d8dc4f",
    "format2/bundles/three_classes": "8835b2802abf46f5",
    "format2/bundles/tumornet": "0b13423e5d210ecf",
}


@pytest.mark.parametrize(("bundle", "identity"), IDENTITIES.items())
def test_a_released_model_keeps_its_identity(bundle, identity):
    assert read_trained(STORED / bundle).identity == identity


@pytest.mark.parametrize("bundle", [name for name in IDENTITIES if name.startswith("format2")])
def test_metadata_is_written_back_as_it_was_stored(bundle):
    section = json.loads((STORED / bundle / METADATA).read_bytes())["melapath"]
    assert json.dumps(Trained.from_stored(section).to_stored()) == json.dumps(section)
