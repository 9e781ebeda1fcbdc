"""From actions to jobs of plain data, in which what sweep points, samples and calls have in common runs once.

`strategy.py` settles what holds for a whole experiment: its shortcuts, its memory budget and its use of the cache.
`planner.py` arranges the sweep's points into passes, and `schedule.py` the samples into batches. `jobs.py` writes each
batch's passes out for the interpreter, with `operations.py` merging the actions at a site and `token_columns.py`
saying where their tokens lie.
"""
