"""Tile features on disk: those that melapath makes, and those of other tools."""
