"""From a manifest to a trained bundle, and the papers' experiments."""
