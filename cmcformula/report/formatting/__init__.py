"""Formats numbers, coefficient tables and ANOVA tables as R prints them."""
