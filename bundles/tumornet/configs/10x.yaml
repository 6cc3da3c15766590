# An overlay: tiles at 1 µm per pixel.
tile_um: 299
