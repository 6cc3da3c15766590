"""How a trained bundle's metadata stores its calibration and its fusion.

The keys are written out, so that a field can be renamed in the code without changing a file or a model's version.
"""

from typing import Any

from monai_apps.stats.calibration import Calibration
from monai_apps.stats.class_calibration import ClassCalibration, Rule
from monai_apps.stats.fusion import Fusion


def calibration_from_stored(stored: dict[str, Any]) -> Rule:
    """Return the calibration of two classes or of several, whichever was stored."""
    if "intercepts" in stored:
        return ClassCalibration(
            slope=stored["slope"],
            intercepts=stored["intercepts"],
            thresholds=stored["thresholds"],
            limits=stored["limits"],
            error_rate=stored["error_rate"],
            fitted_on=stored["fitted_on"],
        )
    return Calibration(
        slope=stored["slope"],
        intercept=stored["intercept"],
        threshold=stored["threshold"],
        low=stored["low"],
        high=stored["high"],
        error_rate=stored["error_rate"],
        fitted_on=stored["fitted_on"],
        screen=stored.get("screen", ""),
    )


def calibration_to_stored(calibration: Rule) -> dict[str, Any]:
    """Return a calibration as the metadata holds it."""
    if isinstance(calibration, ClassCalibration):
        return {
            "slope": calibration.slope,
            "intercepts": calibration.intercepts,
            "thresholds": calibration.thresholds,
            "limits": calibration.limits,
            "error_rate": calibration.error_rate,
            "fitted_on": calibration.fitted_on,
        }
    return {
        "slope": calibration.slope,
        "intercept": calibration.intercept,
        "threshold": calibration.threshold,
        "low": calibration.low,
        "high": calibration.high,
        "error_rate": calibration.error_rate,
        "fitted_on": calibration.fitted_on,
        "screen": calibration.screen,
    }


def fusion_from_stored(stored: dict[str, Any]) -> Fusion:
    """Return the fusion that the metadata holds."""
    return Fusion(intercept=stored["intercept"], numbers=stored["numbers"], categories=stored["categories"])


def fusion_to_stored(fusion: Fusion) -> dict[str, Any]:
    """Return a fusion as the metadata holds it."""
    return {"intercept": fusion.intercept, "numbers": fusion.numbers, "categories": fusion.categories}
