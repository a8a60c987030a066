"""GLMs with a factor of many levels in every model, whose dummies are never built."""
