"""The record of answers in a results folder, and the rule for what is out of date."""
