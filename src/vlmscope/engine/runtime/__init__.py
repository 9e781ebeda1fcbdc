"""The interpreter of jobs, which runs here or on a server that has neither vlmscope nor jaxtyping.

Functions travel to a server as source. So all here are plain ones, with no decorators, no classes and no annotated
inner functions, and the records of `job.py` are dicts whose types appear only in annotations.
"""
