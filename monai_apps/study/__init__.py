"""A whole study: features, cross-validation, and calibration at a second hospital."""
