"""Records trainings in MLflow, compares them, and keeps trained bundles in its registry.

MLflow takes seconds to import, so it is imported only inside the functions that talk to it.
"""
