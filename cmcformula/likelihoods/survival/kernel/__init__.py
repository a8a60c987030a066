"""The kernel for likelihoods that are sums of log-sum-exp terms."""
