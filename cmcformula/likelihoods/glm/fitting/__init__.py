"""Maximum likelihood estimation of one GLM."""
