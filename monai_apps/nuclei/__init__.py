"""The BRAF paper's CellProfiler pipeline: segmentation, shape features, and their statistics."""
