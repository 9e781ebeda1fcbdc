import json

import numpy as np
import pytest
import torch

import vlmscope as vs
from vlmscope import Edit, Graph, Read, ops, tokens


class Plain(torch.nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            self.up, self.down = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU()), torch.nn.Linear(64, 32)

    def encode(self, hidden):
        return self.up(hidden)

    def decode(self, latents):
        return self.down(latents)


class Bent:
    """No module, and its decoder is not linear."""

    def __init__(self):
        self.weight = torch.randn(32, 64, generator=torch.Generator().manual_seed(0)) / 6

    def encode(self, hidden):
        return (hidden @ self.weight).relu()

    def decode(self, latents):
        return (latents @ self.weight.T).tanh()


def of_sae_lens(name="Standard", **settings):
    import sae_lens

    with torch.random.fork_rng():
        torch.manual_seed(0)
        config = getattr(sae_lens, f"{name}SAEConfig")(d_in=32, d_sae=64, **settings)
        return getattr(sae_lens, f"{name}SAE")(config)


SAES = [
    pytest.param(Plain, id="module"),
    pytest.param(Bent, id="object"),
    pytest.param(lambda: of_sae_lens("TopK", k=20), id="top-k", marks=pytest.mark.lens),
    pytest.param(lambda: of_sae_lens(normalize_activations="layer_norm"), id="normalising", marks=pytest.mark.lens),
]


@pytest.mark.slow
@pytest.mark.parametrize("make", SAES)
def test_latents_are_read_and_edited_as_a_hook_would_and_the_graph_saves(llava, make, tmp_path):
    def by_hand(change):
        def hook(hidden):
            error, latents = hidden - sae.decode(sae.encode(hidden)), sae.encode(hidden)
            latents[..., chosen] = change(latents[..., chosen])
            return sae.decode(latents) + error

        with llava.oracle.hook("llm.1", hook):
            return llava.plain()

    sae, chosen = make(), [7, 3, 40]
    edits = {
        "ablate": (ops.AblateLatents(sae, chosen), lambda z: 0 * z),
        "clamp": (ops.ClampLatents(sae, chosen, 4), lambda z: 0 * z + 4),
        "steer": (ops.SteerLatents(sae, chosen, -2), lambda z: z - 2),
    }
    edit = Edit("llm.1", tokens.all, vs.Sweep("how", {name: op for name, (op, _) in edits.items()}))
    graph = Graph(edit, output=llava.output, z=Read("llm.0", tokens.last, ops.Latents(sae, chosen)))
    graph.save(tmp_path)
    assert {file.suffix for file in tmp_path.iterdir()} == {".json", ".safetensors"} and Graph.load(tmp_path) == graph
    found = llava.model.run(Graph.load(tmp_path), llava.data, store=tmp_path / "store")
    for name, (_, change) in edits.items():
        llava.assert_same(found["output"].sel(how=name), by_hand(change))
        llava.assert_different(found["output"].sel(how=name), llava.plain())
    hidden = llava.oracle.record(llava.inputs(0), "llm.0")["llm.0"][0][0, -1]
    llava.assert_same(found["z"][0, 0].sel(feature=chosen), sae.encode(hidden)[chosen].detach())


@pytest.mark.parametrize("make", [Plain, Bent])
def test_the_error_is_kept_so_a_dose_of_zero_changes_nothing(llava, make):
    edit = Edit("llm.1", tokens.all, ops.AblateLatents(make(), range(64), dose=0))
    np.testing.assert_array_equal(llava.run(edit, planner=False), llava.run(planner=False))
    llava.assert_different(llava.run(Edit("llm.1", tokens.all, ops.Reconstruct(make()))), llava.run())


def test_latents_and_amounts_can_differ_by_row(llava):
    sae, data = Plain(), llava.data.assign(latent=[1, 5, 9], value=[2, -3, 0.5])
    together = llava.run(
        Edit("llm.1", tokens.all, ops.ClampLatents(sae, vs.Column("latent"), vs.Column("value"))), data=data
    )
    llava.assert_same(together[1], llava.run(Edit("llm.1", tokens.all, ops.ClampLatents(sae, 5, -3)))[1])


@pytest.mark.lens
def test_a_folder_of_sae_lens_loads(tmp_path):
    sae, hidden = of_sae_lens("JumpReLU"), torch.linspace(-1, 1, 64).view(2, 32)
    sae.save_model(tmp_path)
    torch.testing.assert_close(ops.Latents(vs.load_sae(tmp_path))(hidden), sae.encode(hidden))


class BatchDependent(Plain):
    def encode(self, hidden):
        return self.up(hidden - hidden.mean(0))


@pytest.mark.parametrize(
    ("site", "op", "message"),
    [
        ("vision.1", ops.Latents(Plain()), "cannot take activations of width 24"),
        ("llm.1", ops.Latents(Plain(), [3, 64]), "no latent 64: the autoencoder has 64"),
        ("llm.1", ops.Latents(BatchDependent()), "on the other tokens"),
    ],
)
def test_an_autoencoder_that_does_not_fit_is_refused(idle, site, op, message):
    with pytest.raises(ValueError, match=message):
        idle.model.run(Graph(x=Read(site, op=op)), idle.data)


def test_a_file_can_name_only_a_module_or_autoencoder_that_is_imported(tmp_path):
    Graph(x=Read("llm.1", op=ops.Latents(Bent()))).save(tmp_path)
    index = (tmp_path / "vlmscope.json").read_text()
    for module, name in [("subprocess", "Popen"), ("antigravity", "Bent")]:
        (tmp_path / "vlmscope.json").write_text(
            index.replace(json.dumps(__name__), f'"{module}"').replace("Bent", name)
        )
        with pytest.raises(ValueError, match="Import or define it before loading"):
            Graph.load(tmp_path)


def trained_at(hook, width=32, **more):
    import sae_lens

    metadata = sae_lens.saes.sae.SAEMetadata(hook_name=hook, **more)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        if "hook_name_out" in more:
            sizes = {"d_in": width, "d_sae": 64, "d_out": 32, "apply_b_dec_to_input": False}
            return sae_lens.Transcoder(sae_lens.TranscoderConfig(**sizes, metadata=metadata))
        return sae_lens.StandardSAE(sae_lens.StandardSAEConfig(d_in=width, d_sae=64, metadata=metadata))


@pytest.mark.lens
@pytest.mark.parametrize("site", ["llm.1.mlp_in", "llm.1.mlp"])
def test_a_transcoders_edit_goes_where_it_decodes_to(llava, site):
    transcoder, chosen = trained_at("blocks.1.mlp.hook_in", hook_name_out="blocks.1.hook_mlp_out"), list(range(20))
    transcoder.W_enc.data.normal_(0, 0.3)
    transcoder.W_dec.data.normal_(0, 0.3)

    def ablate(module, args, output):
        return output - transcoder.encode(args[0])[..., chosen] @ transcoder.W_dec[chosen]

    with llava.oracle.hf.model.language_model.layers[1].mlp.register_forward_hook(ablate):
        expected = llava.plain()
    llava.assert_same(llava.run(Edit(site, tokens.all, ops.AblateLatents(transcoder, chosen))), expected)
    llava.assert_different(expected, llava.plain())


@pytest.mark.lens
def test_an_autoencoder_is_held_to_its_own_hook(llava):
    sae = trained_at("blocks.2.hook_resid_pre")
    assert llava.model.run(Graph(x=Read("llm.1", tokens.last, ops.Latents(sae))), llava.data)["x"].any()
    with pytest.raises(ValueError, match=r"which is the site llm\.1"):
        llava.model.run(Graph(x=Read("llm.2", tokens.last, ops.Latents(sae))), llava.data)


@pytest.mark.lens
def test_an_autoencoder_of_hook_z_takes_the_heads_side_by_side(llava):
    sae, chosen = trained_at("blocks.1.attn.hook_z"), list(range(20))

    def ablate(module, args):
        return args[0] - torch.relu((args[0] - sae.b_dec) @ sae.W_enc + sae.b_enc)[..., chosen] @ sae.W_dec[chosen]

    with llava.oracle.hf.model.language_model.layers[1].self_attn.o_proj.register_forward_pre_hook(ablate):
        expected = llava.plain()
    llava.assert_same(llava.run(Edit("llm.1.heads", tokens.all, ops.AblateLatents(sae, chosen))), expected)
    llava.assert_different(expected, llava.plain())
