"""Regions that were drawn on a slide.

`files` opens a file and hands it to a parser: `geojson`, `imagescope`, `asap` or `masks`. Each gives a `Drawing`, which
`formats` defines. `strokes` joins open lines into areas. `regions` then picks the outlines by their `names`, and cuts
out their `holes`.
"""
