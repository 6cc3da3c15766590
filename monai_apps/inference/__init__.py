"""The trained bundle's format, and slide + trained bundles -> result."""
