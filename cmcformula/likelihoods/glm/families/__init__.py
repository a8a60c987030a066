"""GLM families: links, variance functions, deviances and responses."""
