"""Whether the results in a bundle's summary show that it beats chance."""

from collections.abc import Mapping, Sequence
from typing import Any

NOT_SHOWN = "this model has not been shown to beat chance"


def chance_caution(results: Sequence[Mapping[str, Any]]) -> str:
    """From the `results` of a summary. Validation patients chose the weights, so they show nothing here."""
    intervals = {one["split"]: one for one in results if one["auc_low"] is not None}
    if not (held_out := intervals.get("test") or intervals.get("crossval") or intervals.get("calibration")):
        return f"{NOT_SHOWN}: too few held-out patients have tested it"
    return f"{NOT_SHOWN}: its AUC on held-out patients is {held_out['auc']}" if held_out["auc_low"] <= 0.5 else ""
