# An overlay: the paper's 2048 px tiles at 40x.
tile_um: 512
