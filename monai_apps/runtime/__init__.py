"""Running a tile network: devices, engines, ranks and the self-check."""
