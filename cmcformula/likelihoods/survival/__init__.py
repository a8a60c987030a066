"""Cox regression, and the code shared with conditional logistic regression."""
