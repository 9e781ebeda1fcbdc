import json
import re
import subprocess
import sys
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from typer.testing import CliRunner

from support import tiny
from support.oracle import picture
from vlmscope.anatomy.families import idefics3
from vlmscope.anatomy.structure import blocks
from vlmscope.cli import app
from vlmscope.engine.runtime import interpreter
from vlmscope.studies import concept


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    for name in ("idefics3", "vit"):
        for part in getattr(tiny, name)():
            part.save_pretrained(folder / name)
    for n in range(36):
        picture(*[(48, 32), (32, 48)][n % 5 == 0], n).save(folder / f"{n}.png")
    columns = {"label": ["<b>$x^$", "cat"] * 18, "count": [0, 1, 2] * 12, "depth": [n / 7 for n in range(36)]}
    pd.DataFrame({"image": [f"{n}.png" for n in range(36)]} | columns).to_csv(folder / "labels.csv", index=False)
    return folder


def study(folder, out, *options, model="idefics3"):
    arguments = ["study", folder / "labels.csv", "--model", folder / model, "--out", out, *options]
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.slow
def test_a_manifest_becomes_a_self_contained_report(folder, tmp_path):
    result = study(folder, tmp_path, "--prompt", "Is <script>it</script> a cat?")
    assert result.exit_code == 0
    assert re.search(r"(?s)will take about.*do_image_splitting=false.*Probing", result.output)
    page, summary = (tmp_path / "report.html").read_text(), json.loads((tmp_path / "summary.json").read_text())
    assert page.count('class="plot"') == 7 and not summary["skipped"]
    assert not re.search(r'(src|href)="(?!data:|#)|<script|<b>', page)
    assert "&lt;script&gt;it" in page
    assert summary["version"] == 3 and len(summary["samples"]) == 36
    assert len({row["site"] for row in summary["profile"]["table"]}) == 11
    assert summary["readable"]["verdict"] == "Not shown"


@pytest.mark.slow
def test_a_study_that_was_cut_short_resumes(folder, tmp_path):
    options, run_job = ("--prompt", "Is it a cat?"), interpreter.run_job
    with mock.patch.object(interpreter, "run_job", wraps=run_job) as whole:
        study(folder, tmp_path / "whole", *options)
    with mock.patch.object(concept.patching.Patcher, "pooled", side_effect=KeyboardInterrupt):
        assert study(folder, tmp_path / "cut", *options).exit_code != 0
    with mock.patch.object(interpreter, "run_job", wraps=run_job) as rest:
        study(folder, tmp_path / "cut", *options)
    assert rest.call_count < whole.call_count
    assert (tmp_path / "cut/summary.json").read_text() == (tmp_path / "whole/summary.json").read_text()
    assert not (tmp_path / "cut/earlier").exists()

    first = {name: (tmp_path / "cut" / name).read_bytes() for name in ("report.html", "summary.json")}
    assert "Moved the report of another study" in study(folder, tmp_path / "cut", *options, model="vit").output
    assert {name: (tmp_path / "cut/earlier/1" / name).read_bytes() for name in first} == first


def test_a_workbooks_own_questions_are_asked_in_place_of_the_prompt(folder, tmp_path):
    questions = ["Is it a cat?", "Is it a dog?", None] * 12
    table = {"Img Path": [f"{n}.png" for n in range(36)], "Question": questions, "Label": ["yes", "no"] * 18}
    pd.DataFrame(table).to_excel(tmp_path / "a.xlsx", index=False)
    arguments = ["study", tmp_path / "a.xlsx", "--model", folder / "vit", "--out", tmp_path, "--prompt", "What?"]
    assert "holds 0.png as --images" in CliRunner().invoke(app, list(map(str, arguments))).output
    result = CliRunner().invoke(app, list(map(str, [*arguments, "--images", folder])), catch_exceptions=False)
    assert "24 of the 36 rows" in result.output
    rows = json.loads((tmp_path / "summary.json").read_text())["samples"]
    assert [row["prompt"] for row in rows] == [question or "What?" for question in questions]


def test_rows_are_joined_with_their_labels_chosen_and_shown_and_those_with_no_picture_left_out(folder, tmp_path):
    rows = [{"id": n, "image": f"{n}.png" if n < 36 else None, "query": "Is it a cat?"} for n in range(38)]
    labels = [
        {"id": n, "type": "ask" if n > 1 else "tell", "truth": "yn"[n % 2] if n > 1 else ["a"]} for n in range(38)
    ]
    for name, content in [("rows.json", rows), ("labels.json", labels[::-1])]:
        (tmp_path / name).write_text(json.dumps(content))
    arguments = ["study", tmp_path / "rows.json", "--model", folder / "vit", "--out", tmp_path, "--images", folder]
    arguments += ["--label", "truth"]
    for advice, option in [("--join FILE", ["--join", tmp_path / "labels.json"]), ("--where", ["--where", "Type=ask"])]:
        assert advice in CliRunner().invoke(app, list(map(str, arguments))).output
        arguments += option
    output = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output
    assert "2 of the 36 rows" in output and "prompt from query" in output
    assert "2.png (48 x 32) | 'Is it a cat?' | 'y'" in output
    studied = json.loads((tmp_path / "summary.json").read_text())["samples"]
    assert [(row["id"], row["label"]) for row in studied] == [(n, "yn"[n % 2]) for n in range(2, 36)]


@pytest.mark.parametrize(
    ("table", "advice"),
    [
        ("0.png,Is it red?\n", "--names image,question"),
        ("image,other\n0.png,1.png\n", "--image-column 'image' --image-column 'other'"),
        ("image,audio\n0.png,a.wav\n", "--drop audio"),
        ("image,prompt,A,B\n0.png,Which?,x,y\n", "--prompt $'{prompt}\\n{options}'"),
    ],
)
def test_the_commands_remedies_are_its_own_options_and_work(folder, tmp_path, table, advice):
    (tmp_path / "a.csv").write_text(table)
    arguments = ["study", str(tmp_path / "a.csv"), "--images", str(folder), "--out", str(tmp_path)]
    assert advice in CliRunner().invoke(app, arguments).output
    typed = subprocess.run(["bash", "-c", f"printf '%s\\0' {advice}"], capture_output=True, text=True, check=True)
    # The table is read then, and lacks only its labels.
    assert "no column 'label'" in CliRunner().invoke(app, [*arguments, *typed.stdout.split("\0")[:-1]]).output


@pytest.mark.slow
@pytest.mark.parametrize(("label", "contrast"), [("count", [0, 1]), ("Depth", ["high", "low"])])
def test_other_kinds_of_label_are_studied_too(folder, tmp_path, label, contrast):
    result = study(
        folder, tmp_path, "--prompt", "How many?", "--label", label, "--processor", "do_image_splitting=False"
    )
    assert result.exit_code == 0 and "tiles" not in result.output
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["contrast"] == contrast and not summary["skipped"]


@pytest.mark.slow
def test_a_manifest_with_depth_maps_gets_the_dense_study(folder, tmp_path):
    for n in range(16):
        depth = 1000 + 100 * np.asarray(Image.open(folder / f"{n}.png"), dtype=np.uint16)[..., 0]
        Image.fromarray(depth).save(tmp_path / f"depth {n}.png")
    rows = "".join(f"{folder / f'{n}.png'};depth {n}.png\n" for n in range(16))
    (tmp_path / "maps.csv").write_text(f"Image;Depth\n{rows}")
    arguments = ["study", tmp_path / "maps.csv", "--model", folder / "vit", "--out", tmp_path / "out"]
    assert CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).exit_code == 0
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert (summary["study"], summary["profile"]["reduce"], summary["profile"]["metric"]) == ("dense", "mean", "mae")
    assert summary.keys() >= {"ablation", "erasure", "retention"}


@pytest.mark.slow
def test_a_category_by_name_is_set_beside_other_data_and_another_model(folder, tmp_path):
    options = [
        "--per-class",
        10,
        "--distance",
        5,
        "--distance",
        20,
        "--also",
        "presence-2",
        "--compare",
        folder / "vit",
    ]
    arguments = ["study", "Presence-1", "--model", folder / "idefics3", "--out", tmp_path, *options]
    assert CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).exit_code == 0
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert [own["subset"] for own in summary["diagnosis"]["table"]] == [5, 20]
    assert [row["b"] for row in summary["cosines"]["table"][:3]] == ["distance 5", "distance 20", "presence-2"]
    assert summary.keys() >= {"transfer to distance 20", "transfer to presence-2", "comparison"}


@pytest.mark.slow
def test_an_encoder_is_studied_without_a_question(folder, tmp_path):
    assert study(folder, tmp_path, model="vit").exit_code == 0
    assert (tmp_path / "report.html").read_text().count('class="plot"') == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "Give --prompt"),
        (["--label", "colour"], "no column 'colour'"),
        (["--split-by", "count", "--test", "7"], "No row has the count '7'"),
        (["--per-class", "3"], "for drawn scenes"),
        (["--answer", "cat=Yes"], "one --answer for each"),
        (["--processor", "fast"], "KEY=VALUE"),
        (["--model", "./nowhere"], "Cannot find the model"),
    ],
)
def test_a_mistake_gives_one_plain_error_and_no_report(folder, tmp_path, options, message):
    result = study(folder, tmp_path, *options)
    assert result.exit_code == 1 and message in result.output
    assert not list(tmp_path.iterdir())


def test_help_does_not_wait_for_torch():
    subprocess.run([sys.executable, "-c", "import sys, vlmscope.cli; assert 'torch' not in sys.modules"], check=True)


def test_check_shows_what_it_found_and_passes(folder):
    result = CliRunner().invoke(app, ["check", str(folder / "idefics3")])
    assert result.exit_code == 0
    assert "3 blocks at model.vision_model.encoder.layers" in result.output and result.output.count("\nok ") == 7


def test_check_fails_on_a_wrong_geometry(folder, monkeypatch):
    cells = idefics3.cells
    monkeypatch.setattr(idefics3, "cells", lambda rows, columns: cells(rows, columns)[::-1])
    result = CliRunner().invoke(app, ["check", str(folder / "idefics3")])
    assert result.exit_code == 1 and "FAILED  Pixels" in result.output


def test_check_fails_on_a_site_that_is_not_what_its_name_says(folder, monkeypatch):
    monkeypatch.setattr(blocks, "_NORM_BEFORE_MLP", ("layer_norm2", "mlp"))
    result = CliRunner().invoke(app, ["check", str(folder / "idefics3")])
    assert result.exit_code == 1 and "lead to one another: not llm.1.mid" in result.output


def test_check_fails_on_a_site_that_does_nothing(tmp_path):
    hf, processor = tiny.idefics3()
    hf.model.text_model.layers[1].self_attn.o_proj.weight.data.zero_()
    for part in (hf, processor):
        part.save_pretrained(tmp_path)
    result = CliRunner().invoke(app, ["check", str(tmp_path)])
    assert result.exit_code == 1 and "llm.1.scores, llm.1.pattern, llm.1.heads" in result.output
