"""From what the interpreter read to labelled arrays, in memory or in a store."""
