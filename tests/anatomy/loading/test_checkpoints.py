"""Checkpoints as they are published and loaded: quantised, with settings of their own, and thinking."""

import json
from unittest import mock

import numpy as np
import peft
import pytest
import torch
import transformers
from typer.testing import CliRunner

import vlmscope as vs
from support import tiny
from support.planted import lit
from support.subjects import build
from vlmscope import Edit, Graph, Read, Sweep, ops, studies, tokens
from vlmscope.anatomy.observing import memory
from vlmscope.cli import app

ANSWER, DATA = Read("logits", tokens.last), lit(twins=2).assign(prompt=["A cat.", "What is this?"] * 2)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """bitsandbytes' kernels for the CPU want widths that 64 divides."""
    found = [tmp_path_factory.mktemp("checkpoint") for _ in range(2)]
    widths = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 8}
    with mock.patch.dict(tiny.TEXT, widths, num_key_value_heads=8), mock.patch.dict(tiny.PATCHES, widths):
        for seed, folder in enumerate(found):
            for part in tiny.idefics3(seed):
                part.save_pretrained(folder)
    return found


def loaded(folder, quantization=None):
    return vs.load(folder, quantization=quantization, processor_kwargs={"do_image_splitting": False})


def test_in_nf4_an_edit_equals_a_hook_and_a_direction_knows_its_checkpoint(folders):
    plain, own, other = loaded(folders[0]), loaded(folders[0], "nf4"), loaded(folders[1], "nf4")
    reads = [model.run(Graph(x=Read("llm.1", tokens.last)), DATA)["x"] for model in (plain, own, other)]
    assert len({read.attrs["fingerprint"] for read in reads}) == 3 and "nf4" in reads[1].attrs["quantization"]
    for read in reads[:2]:
        u = vs.reading_vector(read[::2], read[1::2])
        graph = Graph(Edit("llm.1", tokens.all, ops.Add(u, 3)), x=ANSWER)
        with own.hf_model.model.text_model.layers[1].register_forward_hook(lambda *call, u=u: call[2] + 3 * u.vector):
            expected = own.hf_model(**own.encode(DATA[0])).logits[0, -1].detach()
        np.testing.assert_allclose(own.run(graph, DATA)["x"][0], expected, atol=0.03)
        with pytest.raises(ValueError, match="another model"):
            other.run(graph, DATA)
    assert own.randomised().hf_model.num_parameters() == plain.hf_model.num_parameters()


def test_in_nf4_a_gradient_equals_a_finite_difference_or_is_refused(folders):
    model, u, answer = loaded(folders[0], "nf4"), torch.eye(64)[5], Read("logits", tokens.last, ops.LogitDiff(5, 6))
    nudge = Edit("llm.0", tokens.last, ops.Add(u, Sweep("step", [-0.01, 0.01])))
    slope = model.run(Graph(nudge, y=answer), DATA)["y"].diff("step")[:, 0] / 0.02
    graph = Graph(y=answer, x=vs.Grad("llm.0", tokens.last, ops.Dot(u), of="y"))
    np.testing.assert_allclose(model.run(graph, DATA)["x"], slope, rtol=0.02, atol=1e-3)
    model.hf_model.model.text_model.layers[0].mlp.up_proj.support_avx512bf16_for_cpu = True
    with pytest.raises(ValueError, match="has no gradients"):
        model.run(graph, DATA)


def test_in_int8_a_result_does_not_depend_on_the_other_rows_or_points(folders):
    model, spike = loaded(folders[0], "int8"), torch.eye(64)[5]

    def run(scales, data):
        edit = Edit("llm.0", tokens.last, ops.Add(spike, Sweep("scale", scales)))
        return model.run(Graph(edit, x=ANSWER), data)["x"][0, 0]

    np.testing.assert_array_equal(run([0, 99], DATA), run([0], DATA[0]))


def test_the_command_line_loads_as_it_is_told(folders):
    with mock.patch.object(vs, "load", wraps=vs.load, create=True) as load:
        options = ["--device", "cpu", "--dtype", "bfloat16", "--quantization", "nf4"]
        result = CliRunner().invoke(app, ["check", str(folders[0]), *options])
    assert result.exit_code == 0, result.output
    assert load.call_args.kwargs == {"device": "cpu", "dtype": "bfloat16", "quantization": "nf4"}
    for option, value, message in [("--device", "gpu", "no device 'gpu'"), ("--dtype", "int8", "float32, bfloat16")]:
        assert message in CliRunner().invoke(app, ["study", "--model", str(folders[0]), option, value]).output


def test_greedy_decoding_takes_the_largest_logit_whatever_the_checkpoint_ships():
    subject = build("qwen2_5_vl")

    def generated(**options):
        return subject.model.generate(Graph(), subject.data, max_new_tokens=12, **options)["text"]

    plain, first = generated(), int(subject.plain()[0].argmax())
    shipped = {"repetition_penalty": 9.0, "no_repeat_ngram_size": 1, "suppress_tokens": [first], "do_sample": True}
    subject.model.hf_model.generation_config.update(**shipped, temperature=0.3)
    assert (generated() == plain).all() and json.loads(generated().attrs["generation"])["repetition_penalty"] == 1
    assert (generated(suppress_tokens=[first]) != plain).any()
    assert json.loads(generated(do_sample=True, seed=0).attrs["generation"])["temperature"] == 0.3


def thinker(opening):
    hf, processor = tiny.llava()
    processor.chat_template = processor.chat_template.replace("assistant:", f"assistant:{opening}")
    return vs.wrap(hf, processor)


SWITCHABLE = "<think>{% if enable_thinking is false %}</think>{% endif %}"
YES = Graph(x=Read("logits", tokens.last, ops.LogitDiff("Yes", "No")))


def test_thinking_is_off_unless_the_user_asks_for_it():
    switchable, finished = thinker(SWITCHABLE), thinker("<think></think>")
    np.testing.assert_array_equal(switchable.run(YES, DATA)["x"], finished.run(YES, DATA)["x"])
    found, expected = (studies.model_answers(model, DATA) for model in (switchable, finished))
    np.testing.assert_array_equal(found.log_probs, expected.log_probs)
    inside = switchable.templated(enable_thinking=True).run(YES, DATA)["x"]
    assert np.abs(inside - finished.run(YES, DATA)["x"]).max() > 1e-2
    table = switchable.token_table("llm.0", DATA[0].assign(response="Yes"))
    assert "".join(table.query("kind == 'response'")["token_text"]).strip() == "Yes"


def test_an_answer_inside_a_thought_that_cannot_be_turned_off_is_refused():
    model = thinker("<think>\n")
    with pytest.raises(ValueError, match="first token is not its answer"):
        model.run(YES, DATA)
    for own in (model, thinker(SWITCHABLE).templated(enable_thinking=True)):
        with pytest.raises(ValueError, match="first token is not its answer"):
            studies.head_patching(own, DATA[0], DATA[2], ops.LogitDiff("Yes", "No"))
    after = Graph(x=Read("logits", tokens.at(-1), ops.LogitDiff("Yes", "No")))
    assert model.run(after, DATA.assign(response="A cat.</think>"))["x"].notnull().all()


def test_a_word_is_not_sought_in_the_templates_system_prompt():
    hf, processor = tiny.llava()
    processor.chat_template = processor.chat_template.replace("<s>", "<s>system: You are a helpful cat.\n")
    model, data = vs.wrap(hf, processor), DATA[0].assign(prompt="Is there a pedestrian ahead?")
    positions = model.run(Graph(x=Read("llm.0", tokens.word("a"))), data)["x"]["position"].values.ravel()
    assert len(positions) == 1 and positions[0] > model.token_table("llm.0", data).query("kind == 'visual'").index[-1]


def test_the_folder_of_an_adapter_loads_with_its_base_model(folders, tmp_path):
    base = loaded(folders[0])
    plain = base.run(Graph(x=ANSWER), DATA[0])["x"][0]
    adapted = peft.get_peft_model(base.hf_model, peft.LoraConfig(target_modules=["o_proj"], init_lora_weights=False))
    adapted.save_pretrained(tmp_path)
    with torch.no_grad():
        expected = adapted(**base.encode(DATA[0])).logits[0, -1]
    np.testing.assert_allclose(loaded(tmp_path).run(Graph(x=ANSWER), DATA[0])["x"][0], expected, atol=1e-4)
    assert np.abs(plain - expected.numpy()).max() > 0.01


def test_kernels_from_the_hub_are_used_only_on_request(folders):
    auto = transformers.AutoModelForImageTextToText
    with mock.patch.object(auto, "from_pretrained", wraps=auto.from_pretrained) as load:
        loaded(folders[0])
    assert load.call_args.kwargs["use_kernels"] is False


def test_a_static_cache_does_not_have_generate_compile(llava):
    expected = llava.model.generate(Graph(), DATA[0], max_new_tokens=3)["text"]
    options = {"cache_implementation": "static", "compile_config": transformers.CompileConfig()}
    options["compile_config"]._compile_all_devices = True  # It does so by itself on CUDA.
    with mock.patch.object(torch, "compile", side_effect=AssertionError):
        assert llava.model.generate(Graph(), DATA[0], max_new_tokens=3, **options)["text"] == expected


def test_an_edit_of_a_routers_discarded_output_is_refused():
    model, gate = vs.wrap(*tiny.qwen3_vl_moe()), "module:model.language_model.layers.1.mlp.gate"
    with pytest.raises(ValueError, match="makes no use of that module's first output"):
        model.run(Graph(Edit(gate, tokens.all, ops.Zero()), x=ANSWER), DATA)
    assert model.run(Graph(x=Read(gate, tokens.last)), DATA)["x"].sizes["feature"] == 6


@pytest.mark.parametrize(
    ("membership", "folder", "file", "used"),
    [
        ("0::/job/step", "", "memory.max", "anon"),
        ("4:memory:/job/step", "memory", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_a_limit_on_a_cgroup_above_the_process_counts(membership, folder, file, used, tmp_path, monkeypatch):
    for path, limit in [("job", "9000\n"), ("job/step", "max\n")]:
        (own := tmp_path / folder / path).mkdir(parents=True)
        (own / file).write_text(limit)
        (own / "memory.stat").write_text(f"file 5000\n{used} 2000\n")
    (tmp_path / "own").write_text(f"1:cpu:/\n{membership}\n")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "own")
    assert memory.memory_of(torch.device("cpu")) == (7000, 9000)
