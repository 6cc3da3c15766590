"""The trained bundle on disk: its format, its loading and its migrations."""
