import matplotlib.pyplot as plt
import pytest
import torch

from support import devices, families
from support.subjects import SHARED, build, shared

torch.set_num_threads(1)  # The tests run in one process per core.

ON_CLIPS = [pytest.param(f"{name}+video", marks=pytest.mark.slow) for name in families.WITH_VIDEO]
VLMS = [*families.VLMS, pytest.param("real-smolvlm", marks=pytest.mark.real)]
ENCODERS = [*families.ENCODERS, pytest.param("real-vit", marks=pytest.mark.real)]
ONLY_IN_THE_FULL_RUN = {
    "smolvlm", "idefics2", "llava_next", "llava_onevision", "qwen2_vl", "internvl", "ovis2", "mistral3", "paligemma",
    "qwen3_5", "gemma4", "dinov2_with_registers", "siglip",
}  # fmt: skip
"""`make quick` keeps one family of each kind: tiled, cropped, packed, deepstack, bidirectional, cross-attending."""


def pytest_generate_tests(metafunc):
    """Run a test on every model of its fixture's kind, and if it is marked so, on clips too."""
    on_clips = ON_CLIPS if metafunc.definition.get_closest_marker("on_clips") else []
    by_fixture = {"subject": VLMS + ENCODERS, "fresh_subject": VLMS + ENCODERS, "any_vlm": VLMS}
    chosen = [mark.args[0] for mark in metafunc.definition.iter_markers("parametrize")]
    for fixture, names in by_fixture.items():
        if fixture in metafunc.fixturenames and fixture not in chosen:
            metafunc.parametrize(fixture, names + on_clips, indirect=True)


def pytest_itemcollected(item):
    given = getattr(item, "callspec", None) and item.callspec.params.values()
    if any(isinstance(name, str) and name in ONLY_IN_THE_FULL_RUN for name in given or ()):
        item.add_marker(pytest.mark.slow)
    if "bridged" in item.fixturenames:
        item.add_marker(pytest.mark.lens)


def pytest_runtest_setup(item):
    # Only a marked test is skipped. One that lacks the mark fails, since `make test` would never run it.
    if item.get_closest_marker("lens"):
        pytest.importorskip("transformer_lens")


@pytest.fixture(autouse=True)
def leave_nothing_behind():
    with devices.precision():
        yield
    plt.close("all")
    for subject in SHARED.values():
        subject.model.cache.clear()


@pytest.fixture
def subject(request):
    return shared(request.param)


@pytest.fixture
def fresh_subject(request):
    """One that has never run."""
    return build(request.param)


@pytest.fixture
def any_vlm(request):
    return shared(request.param)


@pytest.fixture
def vlm():
    return shared("idefics3")


@pytest.fixture
def llava():
    """One row of the vision tower per picture, 3 vision blocks and 4 LLM blocks."""
    return shared("llava")


@pytest.fixture
def encoder():
    return shared("vit")


@pytest.fixture
def idle(vlm):
    """The tiny VLM, for a test of something that must be settled before the model runs."""

    def refuse(*_):
        pytest.fail("The model ran.")

    handles = [module.register_forward_pre_hook(refuse) for module in vlm.model.hf_model.model.children()]
    yield vlm
    for handle in handles:
        handle.remove()


@pytest.fixture
def any_difference(monkeypatch):
    """A random or shrunken model tells pictures apart too faintly for a study, and its arithmetic is the same."""
    monkeypatch.setattr("vlmscope.studies.causal.counterfactuals.LEAST_DIFFERENCE", 0)
