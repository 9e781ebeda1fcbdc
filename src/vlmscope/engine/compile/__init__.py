"""From a graph and data to actions that have been checked on every sample."""
