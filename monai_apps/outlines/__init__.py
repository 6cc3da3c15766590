"""Regions that were drawn on a slide."""
