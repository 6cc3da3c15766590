# An overlay: the paper's 512 px tiles at 40x.
tile_um: 128
