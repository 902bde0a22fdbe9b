"""Learning what a world hides: whether the past matters, a filter that sums it up, and the noise that is left."""
