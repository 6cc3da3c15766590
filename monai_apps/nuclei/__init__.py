"""Finding nuclei, measuring their shapes, and testing the measurements in a cohort."""
