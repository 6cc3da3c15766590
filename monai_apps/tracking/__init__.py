"""MLflow: runs, their comparison, and the registry."""
