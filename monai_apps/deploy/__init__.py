"""The MONAI Deploy app, and its packaging."""
