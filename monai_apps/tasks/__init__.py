"""What is predicted, and how it is decided, judged and worded."""
