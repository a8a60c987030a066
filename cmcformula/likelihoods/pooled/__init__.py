"""Fits and selection over multiple imputations, for any class of model."""
