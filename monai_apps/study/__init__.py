"""Work on a whole labelled cohort: cross-validation, evaluation, fusion and calibration."""
