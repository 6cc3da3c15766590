"""Pixels as text, for a page that needs no other file."""

import base64
import io

import numpy as np
from PIL import Image


def data_uri(pixels: np.ndarray, kind: str) -> str:
    """Return a picture as a `data:` address. `kind` is jpeg or png."""
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, kind, quality=85)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
