"""Pages, pictures and DICOM objects. They show answers and figures, and decide nothing."""
