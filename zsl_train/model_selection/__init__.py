"""Validation on class folds: the search for settings, and calibration."""
