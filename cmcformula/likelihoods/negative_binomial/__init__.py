"""The negative binomial of ``MASS::glm.nb``, with theta estimated separately per model."""
