"""Finding nuclei, measuring their shapes, and testing the measurements in a cohort.

All of it works at 0.5 µm per pixel. Only `network_segmenter` and `training_cohort` need torch.

Finding the nuclei of one tile:
    segmenter            the `Segmenter` interface, the `Window` that it takes and the `Objects` that it gives
    cellprofiler         the BRAF paper's segmenter, after CellProfiler
    network_segmenter    a trained `nuclei` bundle as a segmenter
    imported_segmenter   another program's detections as a segmenter; `outline_files` reads them
    screening            tells nuclei from pigment, and marks those that are as dark as lymphocytes
    label_images         small operations on label images

Measuring them:
    shapes               the shape features and outlines of a label image's objects
    measurement          goes through a slide's tiles, and sums the features
    object_files         writes a slide's nuclei.csv and nuclei.geojson; `geojson_search` finds nuclei in the latter

`melapath nuclei`:
    command              the job that the runner takes the slides through
    folder               the tables of the output folder
    slide_result         one slide, from its tumour regions to its row of slides.csv
    cohort_analysis      a labelled cohort's tests and models, as `cohort_statistics` computes them
    model_evaluation     evaluates one of those models, and logs it in MLflow
    figures              the overlays and the box plots

Training a segmenter:
    labelled_pictures    reads a picture with its label image or outlines
    training_cohort      the cohort of such pictures, split by patient
    matching             scores found nuclei against labelled ones
"""
