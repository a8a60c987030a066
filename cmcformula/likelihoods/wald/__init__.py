"""Selection and results with a sandwich covariance, for any class of model that has scores."""
