# An overlay: tiles at 2 µm per pixel.
tile_um: 598
