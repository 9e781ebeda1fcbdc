"""From actions to jobs of plain data, in which what sweep points, samples and calls have in common runs once."""
