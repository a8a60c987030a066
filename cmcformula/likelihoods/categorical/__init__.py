"""Code shared by the ordinal and multinomial models."""
