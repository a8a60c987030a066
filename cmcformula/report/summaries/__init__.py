"""Builds the summaries of fits, selections and resampling results."""
