"""Owning an output folder, and writing its files safely."""
