"""What the oldest releases that pyproject.toml allows cannot do, for `make test-lowest`."""

import pytest
import transformers
from packaging.version import Version
from torch.utils import backend_registration

from support.tiny import HAS_LANCZOS

IS_OLDEST_TRANSFORMERS = Version(transformers.__version__).release[:2] == (5, 23)
needs_pretend_device = pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="This torch cannot register a backend from Python.",
)
depends_on_trained_weights = pytest.mark.xfail(
    not HAS_LANCZOS,
    reason="Other code resizes the pictures, so the tiny model trains to other weights and a close result may differ.",
    raises=AssertionError,
)
