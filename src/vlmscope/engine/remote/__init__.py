"""Run jobs on an NDIF server. The client holds the model's structure and none of its weights."""

from vlmscope.engine.remote.connection import RemoteError
from vlmscope.engine.remote.hosted import Remote, load_remote

__all__ = ["Remote", "RemoteError", "load_remote"]
