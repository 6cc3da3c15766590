"""The papers' experiments: sweeps of trainings, with their tables and figures."""
