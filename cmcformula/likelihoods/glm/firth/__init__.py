"""Firth's penalized likelihood for logistic regression."""
