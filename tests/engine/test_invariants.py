"""What must hold on every model. Errors for edits that cannot take effect are in compile/test_errors.py."""

import gc
import random
from contextlib import ExitStack

import numpy as np
import pytest
import torch

import vlmscope as vs
from support import devices
from support.oracle import picture
from vlmscope import ops, tokens

PARTS = ["embed", "1", "1.attn", "1.mlp", "1.heads", "1.pattern", "norm"]
SITES = [*(f"vision.{part}" for part in PARTS), "projector", *(f"llm.{part}" for part in PARTS)]


def sites_of(subject):
    absent = ["vision.norm"] * (subject.oracle.paths["vision"].norm is None)
    return [site for site in SITES if site not in absent and (subject.oracle.is_vlm or site.startswith("vision"))]


@pytest.mark.on_clips
def test_an_empty_graph_gives_the_plain_output(subject):
    subject.assert_same(subject.run(), subject.plain())
    assert subject.model.run(vs.Graph(), subject.data) == {}


@pytest.mark.on_clips
def test_a_dose_or_scale_of_zero_changes_nothing_at_all(subject):
    edits = []
    for site in ["vision.1", subject.site]:
        vector = subject.vector(site)
        edits += [
            vs.Edit(site, tokens.all, ops.Add(vector, scale=0)),
            vs.Edit(site, ~tokens.at(0), ops.ProjectOut(vector, dose=0)),
            vs.Edit([site, f"{site}.pattern"], tokens.all, ops.Patch(subject.data, dose=0)),
        ]
    np.testing.assert_array_equal(subject.run(*edits), subject.run())


@pytest.mark.on_clips
def test_a_sample_does_not_depend_on_its_batch(subject):
    graph = vs.Graph(
        vs.Edit("vision.0", tokens.left(), ops.Add(subject.vector("vision.0"))),
        vs.Edit(subject.site, subject.seen, ops.ProjectOut(subject.vector(subject.site))),
        output=subject.output,
        pooled=vs.Read(["vision.1", subject.site], ~tokens.at(0), ops.Mean()),
        tiles=vs.Read("vision.1.pattern", tokens.all, ops.Norm()),
        attention=vs.Read(f"{subject.site}.pattern", tokens.all, ops.Spectrum(2)),
    )
    alone = subject.model.run(graph, subject.data, batch_size=1)
    together = subject.model.run(graph, subject.data[::-1], batch_size=8)
    for name in alone:
        subject.assert_same(together[name][::-1], alone[name])


@pytest.mark.parametrize("side", ["left", "right"])
def test_the_padding_side_and_amount_do_not_matter(any_vlm, side):
    samples = any_vlm.data[:2]
    batch = any_vlm.oracle.encode(samples, [0, 1], padding=True, padding_side=side, pad_to_multiple_of=64)
    edit = vs.Edit("llm.1", tokens.last | tokens.at(1), ops.Add(any_vlm.vector("llm.1")))
    graph = vs.Graph(edit, output=any_vlm.output, pooled=vs.Read("llm.2", tokens.all, ops.Mean()))
    padded, alone = (any_vlm.model.generate(graph, data, max_new_tokens=3, batch_size=1) for data in (batch, samples))
    assert padded["text"].values.tolist() == alone["text"].values.tolist()
    any_vlm.assert_same(padded["pooled"], alone["pooled"])
    any_vlm.assert_same(any_vlm.run(edit, data=batch), alone["output"])


@pytest.mark.on_clips
def test_every_read_equals_a_hook(subject):
    sites = sites_of(subject)
    result = subject.model.run(vs.Graph(**{site: vs.Read(site) for site in sites}), subject.data)
    for row in range(len(subject.data)):
        for site, calls in subject.oracle.record(subject.inputs(row), *sites).items():
            # Among several images a hook also sees padding, and in packed towers one matrix for them all.
            if row < 2 or not site.startswith("vision"):
                read = result[site][row].values
                subject.assert_same(read[~np.isnan(read)], torch.cat([call.flatten() for call in calls]))


def test_several_images_are_encoded_as_each_is_alone(any_vlm):
    pictures = any_vlm.data.pictures(len(any_vlm.data) - 1)
    if any_vlm.oracle.hf.config.model_type == "llava_onevision":
        pictures = [pictures * 2, pictures, pictures]  # It would tile a picture that is alone.
    else:
        pictures = [pictures, *pictures]
    graph = vs.Graph(hidden=vs.Read("vision.1"), spectra=vs.Read("vision.1.pattern", tokens.all, ops.Spectrum(3)))
    for read in any_vlm.model.run(graph, vs.Samples(image=pictures, prompt="What is this?")).values():
        together, apart = read[0].values, read[1:].values
        any_vlm.assert_same(together[~np.isnan(together)], apart[~np.isnan(apart)])


@vs.op
def sharpen(pattern):
    return pattern**2 / (pattern**2).sum(-1, keepdim=True)


@pytest.mark.on_clips
def test_every_edit_equals_a_hook_on_the_first_forward_and_on_later_ones(fresh_subject):
    subject = fresh_subject
    subject.data = subject.data[
        : 1 if subject.is_real else None
    ]  # Real weights are slow, and batches are tested above.
    for site in ["vision.1", *(site for site in sites_of(subject) if site not in subject.case.unused)]:
        vector = None if site.endswith("pattern") else subject.vector(site)
        op = sharpen if vector is None else ops.Add(vector, scale=2)
        edited = subject.run(vs.Edit(site, tokens.all, op))
        with subject.oracle.hook(
            site, lambda h, v=vector: h**2 / (h**2).sum(-1, keepdim=True) if v is None else h + 2 * v
        ):
            subject.assert_same(edited, subject.plain())
        subject.assert_different(edited[0], subject.oracle.output(subject.inputs(0)))


@pytest.mark.on_clips
def test_projecting_a_subspace_out_of_visual_tokens_equals_a_hook(subject):
    basis = torch.stack([subject.vector(subject.site, seed) for seed in (0, 1)])
    center = subject.vector(subject.site, 2)
    projector = torch.linalg.pinv(basis) @ basis
    edited = subject.run(vs.Edit(subject.site, subject.seen, ops.ProjectOut(basis, dose=0.7, center=center)))
    for row in range(len(subject.data)):
        inputs = subject.inputs(row)
        kinds = subject.model.token_table(subject.site, subject.data[row]).kind.values
        visual = torch.tensor(kinds == subject.seen.kind)[None]

        def project(hidden, visual=visual):
            hidden[visual] -= 0.7 * (hidden[visual] - center) @ projector
            return hidden

        with subject.oracle.hook(subject.site, project):
            subject.assert_same(edited[row], subject.oracle.output(inputs))


@pytest.mark.parametrize("tower", ["vision", "last"])
@pytest.mark.on_clips
def test_patching_one_direction_equals_a_hook_at_every_later_site(subject, tower):
    site = "vision.0" if tower == "vision" else subject.site
    data = subject.data[:2]
    others = [[picture(*image.size, seed=9 + n) for n, image in enumerate(data.pictures(row))] for row in range(2)]
    if "video" in data:
        donors = data.assign(
            video=[vs.Clip(own, fps=clip.fps) for own, clip in zip(others, data["video"], strict=True)]
        )
    else:
        donors = data.assign(image=others)
    u = torch.nn.functional.normalize(subject.vector(site), dim=0)
    later = subject.model.sites(f"{site[:-1]}{int(site[-1]) + 1}:")
    later = later[: len(subject.oracle.hf.get_submodule(subject.oracle.paths[site[:-2]].blocks)) - int(site[-1]) - 1]
    graph = vs.Graph(vs.Edit(site, tokens.all, ops.Patch(donors, u)), later=vs.Read(later, tokens.all, ops.Mean()))
    result = subject.model.run(graph, data)["later"]
    for row in range(2):
        donor = subject.oracle.record(subject.oracle.encode(donors, [row]), site)[site][0]
        with subject.oracle.hook(site, lambda h, donor=donor: h + ((donor - h) @ u)[..., None] * u):
            seen = subject.oracle.record(subject.inputs(row), *later)
        subject.assert_same(result[row], torch.stack([seen[name][0].flatten(0, -2).mean(0) for name in later]))


@pytest.mark.on_clips
def test_spectra_equal_a_dense_solver_on_eager_attention(subject):
    assert subject.oracle.hf.config._attn_implementation == "sdpa"
    allowed = 0.03 if devices.IS_ROUNDED else 1e-4
    for site in dict.fromkeys(["vision.1.pattern", f"{subject.site}.pattern"]):
        graph = vs.Graph(
            top=vs.Read(site, tokens.all, ops.Spectrum(3)), gap=vs.Read(site, tokens.all, ops.SpectralGap())
        )
        result = subject.model.run(graph, subject.data)
        for row in range(2):
            patterns = subject.oracle.record(subject.inputs(row), site)[site]
            moduli = np.concatenate([-np.sort(-np.abs(np.linalg.eigvals(p.double())))[..., :3] for p in patterns])
            top, gap = (result[name][row].values for name in ("top", "gap"))
            np.testing.assert_allclose(top[~np.isnan(top)], moduli.flatten(), atol=allowed)
            np.testing.assert_allclose(gap[~np.isnan(gap)], 1 - moduli[..., 1].flatten(), atol=allowed)


@vs.op
def exaggerate(hidden):
    """Mixes tokens, so it would notice if it were shown more of them without the cache."""
    return hidden + 0.2 * hidden.mean(-2, keepdim=True)


@pytest.mark.on_clips
def test_steering_is_the_same_with_and_without_the_cache(any_vlm):
    steps = tokens.last | tokens.generated
    graph = vs.Graph(
        vs.Edit("vision.1", tokens.visual, ops.Add(any_vlm.vector("vision.1"))),
        vs.Edit("llm.0", any_vlm.seen, ops.Add(any_vlm.vector("llm.0"))),
        vs.Edit("llm.1", steps, ops.Add(any_vlm.vector("llm.1", 1)) >> exaggerate),
        vs.Edit("llm.1.pattern", steps, sharpen, heads=[0, 2]),
        logits=vs.Read("logits", steps),
        attention=vs.Read("llm.3.pattern", steps),
    )
    cached, uncached = (
        any_vlm.model.generate(graph, any_vlm.data, max_new_tokens=5, use_cache=c) for c in (True, False)
    )
    assert cached["text"].values.tolist() == uncached["text"].values.tolist()
    for name in ("logits", "attention"):
        any_vlm.assert_same(cached[name], uncached[name])


@pytest.mark.on_clips
def test_steered_generation_equals_hooked_generate(any_vlm):
    hf, on_image, on_steps = any_vlm.oracle.hf, any_vlm.vector("llm.0"), 3 * any_vlm.vector("llm.1", 1)
    graph = vs.Graph(
        vs.Edit("projector", tokens.all, ops.Add(on_image)),
        vs.Edit("llm.1", tokens.last | tokens.generated, ops.Add(on_steps)),
        logits=vs.Read("logits", tokens.last | tokens.generated),
    )
    result = any_vlm.model.generate(graph, any_vlm.data, max_new_tokens=5)

    def steer(hidden):
        hidden[:, -1] += on_steps
        return hidden

    for row in range(len(any_vlm.data)):
        inputs = any_vlm.inputs(row)
        with ExitStack() as stack:
            stack.enter_context(any_vlm.oracle.hook("projector", lambda hidden: hidden + on_image))
            stack.enter_context(any_vlm.oracle.hook("llm.1", steer))
            plain = hf.generate(
                **inputs, max_new_tokens=5, do_sample=False, output_logits=True, return_dict_in_generate=True
            )
        new = plain.sequences[0, inputs["input_ids"].shape[1] :]
        assert result["text"][row] == any_vlm.model.processor.decode(new, skip_special_tokens=True).strip()
        any_vlm.assert_same(result["logits"][row].dropna("token"), torch.cat(plain.logits))


@pytest.mark.on_clips
def test_a_sweep_equals_the_loop_of_single_runs(subject):
    def edit(site, dose):
        return vs.Edit(site, subject.seen, ops.Add(subject.vector(subject.site), scale=dose))

    sites, doses = [subject.site[:-1] + block for block in "01"], [0.5, -2.0]
    swept = subject.run(edit(vs.Sweep("layer", sites), vs.Sweep("dose", doses)))
    looped = np.array([[subject.run(edit(site, dose)) for dose in doses] for site in sites])
    subject.assert_same(swept, np.moveaxis(looped, 2, 0))
    subject.assert_different(swept[:, 0, 0], swept[:, 1, 0])


def state_of(subject):
    hf = subject.model.hf_model
    return {
        "attention": [module.config._attn_implementation for module in hf.modules() if hasattr(module, "config")],
        "hooks": [(len(module._forward_hooks), len(module._forward_pre_hooks)) for module in hf.modules()],
        "training": [module.training for module in hf.modules()],
        "weights": [float(weight.detach().sum()) for weight in hf.parameters()],
        "padding": getattr(getattr(subject.model.processor, "tokenizer", None), "padding_side", None),
        "grad": torch.is_grad_enabled(),
    }


@pytest.mark.parametrize("fault", [RuntimeError, KeyboardInterrupt])
@pytest.mark.on_clips
def test_a_run_leaves_the_model_as_it_was(subject, fault):
    @vs.op
    def fail(hidden):
        raise fault

    plain = subject.plain()
    edits = [vs.Edit("vision.0.pattern", tokens.all, sharpen), vs.Edit(subject.site, tokens.all, fail)]
    subject.model.hf_model.train()
    try:
        before = state_of(subject)
        with pytest.raises(fault):
            subject.run(*edits)
        if subject.oracle.is_vlm:
            with pytest.raises(fault):
                subject.model.generate(vs.Graph(*edits), subject.data)
        subject.assert_same(subject.run(), plain)
        assert state_of(subject) == before
    finally:
        subject.model.hf_model.eval()
    np.testing.assert_array_equal(subject.plain(), plain)


@pytest.mark.on_clips
def test_a_read_is_a_copy_that_later_changes_do_not_reach(subject):
    @vs.op
    def overwrite(hidden):
        assert not hidden.requires_grad
        return hidden.zero_()

    reads = {
        "spoiler": vs.Read("vision.0", tokens.all, overwrite),
        "clean": vs.Read("vision.0"),
        "output": subject.output,
    }
    result = subject.model.run(vs.Graph(**reads), subject.data)
    subject.assert_same(result["output"], subject.plain())
    assert np.nanstd(result["clean"]) > 0


@pytest.mark.on_clips
def test_memory_stays_flat_over_repeated_runs(subject):
    def tensors_after_a_run():
        subject.run(vs.Edit(subject.site, subject.seen, ops.Patch(subject.data, dose=vs.Sweep("dose", [0, 1]))))
        return sum(issubclass(type(thing), torch.Tensor) for thing in gc.get_objects())

    # With the collector off, an activation caught in a reference cycle counts as a leak too.
    gc.freeze()  # What is there already need not be looked through.
    gc.disable()
    try:
        counts = [tensors_after_a_run() for _ in range(3)]
    finally:
        gc.enable()
        gc.unfreeze()
    assert counts[2] <= counts[1]


@pytest.mark.on_clips
def test_sampling_follows_its_seed_and_leaves_the_global_state_alone(any_vlm):
    def sample(seed, **options):
        options |= {"do_sample": True, "temperature": 5.0, "max_new_tokens": 4, "seed": seed}
        return any_vlm.model.generate(vs.Graph(), any_vlm.data, **options)["text"].values.tolist()

    before = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    assert sample(1) == sample(1, batch_size=1) != sample(2)
    assert torch.equal(before[0], torch.get_rng_state())
    assert np.array_equal(before[1], np.random.get_state()[1])
    assert before[2] == random.getstate()
