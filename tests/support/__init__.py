"""What the tests share: tiny models, the hook oracle, random graphs and a pretend accelerator."""

from vlmscope.anatomy.observing import user_code

# These stand in for libraries, or only count calls. Taken for a user's patches, they would switch the shortcuts off.
user_code.LIBRARIES.update(f"support.{name}" for name in ("flash", "planning", "pretend_device"))
