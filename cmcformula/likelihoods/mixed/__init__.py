"""Models with random effects: linear by ML and REML, binomial and Poisson by Laplace."""
