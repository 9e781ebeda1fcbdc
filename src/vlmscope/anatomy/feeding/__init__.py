"""Data as one model takes it.

A `Feed` (`feed.py`) makes batches of any of its rows, and knows each row's token table before any picture is processed.
It first has `video.py` choose each clip's frames. `labels.py` turns a map of pixels into one label for each token.
"""
