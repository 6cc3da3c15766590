"""What is written about a cohort: its figures, its study page and the model card."""
