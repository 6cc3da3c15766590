"""Figures from answers and labels, with the patient as the unit."""
