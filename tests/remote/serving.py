"""Run a command with the test server up, and its address and a key in the environment."""

import os
import subprocess
import sys
import tempfile

from prepare import MODELS
from server import TRUSTED, Server

with tempfile.TemporaryDirectory() as home:
    server = Server(".venv-ndif", home, MODELS)
    try:
        server.start()
        sys.exit(subprocess.run(sys.argv[1:], env=os.environ | {"NDIF_API_KEY": TRUSTED}).returncode)
    finally:
        server.stop()
