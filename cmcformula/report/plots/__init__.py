"""Draws the plots of fits, selections and resampling results with matplotlib."""
