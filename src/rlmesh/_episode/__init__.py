"""One episode: the lane that plays it, and the ports by which it reaches an env and a model."""
