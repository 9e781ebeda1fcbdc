"""What the oldest releases that pyproject.toml allows cannot do, for `make test-lowest`."""

from importlib.metadata import version

import pytest
from packaging.version import Version
from torch.utils import backend_registration

HAS_LANCZOS = Version(version("torchvision")) >= Version("0.27")
IS_OLDEST_TRANSFORMERS = Version(version("transformers")).release[:2] == (5, 23)
needs_pretend_device = pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="This torch cannot register a backend from Python.",
)
