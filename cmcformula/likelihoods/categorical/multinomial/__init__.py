"""The multinomial logit for unordered categories, as nnet::multinom."""
