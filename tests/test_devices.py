"""A part of `make test-devices`. The pretend accelerator cannot be unloaded, so each setup takes a process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.releases import needs_pretend_device

# Every study runs on one of the two setups, and whatever else tests/devices has on both.
STUDIES = "(concept or spectra or circuit or alignment or knockout or lens)"


@pytest.mark.slow
@needs_pretend_device
@pytest.mark.parametrize(
    ("setup", "family", "studies"),
    [("reversed+mps", "qwen2_5_vl", STUDIES), ("one+bfloat16+autocast", "siglip", f"not {STUDIES}")],
    ids=["two devices with no float64", "16 bits"],
)
def test_the_invariants_the_studies_and_check_pass_on_a_pretend_accelerator(setup, family, studies):
    chosen = f"{family} or (every_study and {studies}) or not (test_invariants or check_passes or every_study)"
    command = [sys.executable, "-m", "pytest", "tests/devices", "tests/engine/test_invariants.py", "-qk", chosen]
    subprocess.run(command, cwd=Path(__file__).parent.parent, env=os.environ | {"PRETEND": setup}, check=True)
