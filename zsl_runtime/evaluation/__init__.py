"""Accuracy metrics and timing of a bundle."""
