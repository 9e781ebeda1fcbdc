"""Fetch the models and install vlmscope from a wheel, while there is still a network."""

import shutil
import subprocess
import sys
from pathlib import Path

import vlmscope as vs

MODELS = {
    "HuggingFaceTB/SmolVLM-256M-Instruct": "image-text-to-text",
    "google/vit-base-patch16-224": "image-classification",
}

if __name__ == "__main__":
    for name in MODELS:
        vs.load(name)
    shutil.rmtree(site := Path(sys.argv[1]) / "site-packages", ignore_errors=True)
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", site, "."], check=True)
