"""What is written about one slide, and the batch's list of slides."""
