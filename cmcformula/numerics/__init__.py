"""Numerical routines that every class of model shares."""
