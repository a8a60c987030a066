"""Accuracy scores, calibration and shrinkage of predictions, for each model class."""
