"""Whom a training, a study, a calibration or a fusion takes. It needs no torch, so a mistake is refused at once."""
