"""Plain statistics on arrays and tables. Nothing here knows of slides or models."""
