"""Explain one reply: how much each word depends on the picture, on which part of it, and through which heads.

Everything is measured on one pass over the finished reply, in which every word's log-probability can be read at once.
To remove a part of the picture is to give the LLM a grey picture's tokens there. `reply.py` does that, `saliency.py`
makes the maps, `map_scores.py` scores any map by such removals, and `why.py` puts the parts together.
"""
