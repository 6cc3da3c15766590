"""Matplotlib figures. They are made without pyplot, which keeps every figure alive and is not safe on threads."""

import numpy as np
from matplotlib.figure import Figure

MIN_WIDTH_INCHES = 6


def new_figure(rows: int, columns: int, panel_inches: tuple[float, float] = (4.4, 4.6)) -> tuple[Figure, np.ndarray]:
    """Return a figure and its panels, as an array of shape (rows, columns)."""
    width, height = panel_inches
    figure = Figure(figsize=(max(width * columns, MIN_WIDTH_INCHES), height * rows), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)
