"""Pixels and geometry: readers, the tile grid, tissue and outlines."""
