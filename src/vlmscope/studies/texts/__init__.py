"""Studies of what a model writes."""
