"""From a slide to the tiles that are fit to score: the grid, tissue, tile checks and stain."""
