"""The steps of `inference.yaml`, and the runner that takes slides through them."""
