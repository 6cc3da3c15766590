"""The manifest, its labels, and patient splits."""
