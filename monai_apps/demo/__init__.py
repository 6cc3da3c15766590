"""The generated cohort, and the demo that trains on it."""
