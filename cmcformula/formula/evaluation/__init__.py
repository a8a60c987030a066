"""Evaluates formula expressions on data, with R's operators and functions."""
