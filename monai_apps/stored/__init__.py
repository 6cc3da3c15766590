"""A trained bundle on disk: its format, its config as data, and the migration of older ones. None needs torch."""
