"""The file formats of slides: their headers, and the decoders of their pixels. Start at `containers.FORMATS`."""
