"""The scaling policy. `decide.decide` is its entry: observations in, actions out."""
