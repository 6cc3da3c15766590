"""Drawn H&E, for the demo and for the self-check of a network."""
