"""The command line. Heavy imports wait until a command runs, so that `--help` is instant."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

import typer
import yaml

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_AS_OPTIONS: dict[str, Any] = {
    r"image=\[(vs\.Column[^]]*)\]": lambda found: " ".join(f"image={column}" for column in found[1].split(", ")),
    r"video=vs\.Clip\(.*start=vs\.Column\('(.*)'\), end=vs\.Column\('(.*)'\)\)": r"--window \1,\2",
    r"\b(image|prompt)=vs\.Column\(([^)]*)\)": r"--\1-column \2",
    r"names=\[([^]]*)\]": lambda found: "--names " + re.sub(r"[' ]", "", found[1]),
    r"\b(bits)=(\d+), to Samples\.read": r"--\1 \2",
    r"(?<!json\", )\broot=(')?": lambda found: "--images '" if found[1] else "--images",
    r"pass (\w+)=None(?<!image=None)": r"pass --drop \1",
    r"\bencoding=": "--encoding ",
    r"\bwithin=False": "--within none",
    "trust_remote_code=True": "--trust-remote-code",
    r"\btask='(\w+)'": r"--task \1",
    r" For text alone, pass image=None\.": "",
    r'; prompt="" shows the picture alone': " with --prompt",
    r"\bprompt=('[^']*\{[^']*')": r"--prompt $\1",
    r'data = vs\.Samples\.read\("coco\.json", root=(.*)\)': r"\nThen give coco.json as the manifest, with --images \1",
    r"pass split=False or drop": "use --split-by or drop",
}
"""The library's errors advise keywords, for which the command line has options."""

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
Settings = Annotated[
    list[str] | None,
    typer.Option("--processor", metavar="KEY=VALUE", help="A processor setting, such as do_image_splitting=false."),
]

_MODEL = "Loading the model"
Device = Annotated[
    str | None, typer.Option(help="Such as cpu, cuda:1 or mps. Default: the GPU.", rich_help_panel=_MODEL)
]
DeviceMap = Annotated[str | None, typer.Option(help="auto, to shard it over all GPUs.", rich_help_panel=_MODEL)]
Dtype = Annotated[str | None, typer.Option(help="float32, bfloat16 or float16.", rich_help_panel=_MODEL)]
Quantization = Annotated[str | None, typer.Option(help="nf4 or int8, by bitsandbytes.", rich_help_panel=_MODEL)]
Trust = Annotated[bool, typer.Option("--trust-remote-code", help="Run the checkpoint's code.", rich_help_panel=_MODEL)]
Paths = Annotated[
    list[str] | None,
    typer.Option(metavar="PART=MODULE", help="Name the vision, projector or llm module.", rich_help_panel=_MODEL),
]


@app.callback()
def main() -> None:
    """Causal experiments on vision-language models."""
    # On a CPU, a pass spends up to a tenth of its time on page faults. PyTorch reads this before its first tensor.
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def _option(panel: str, help: str, metavar: str | None = None, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, rich_help_panel=panel, **more)


@app.command()
def why(
    pictures: Annotated[list[Path], typer.Argument(metavar="PICTURE", help="A picture, several, or a video.")],
    prompt: Annotated[str, typer.Option(help="The question.")] = "Describe this picture in one sentence.",
    answer: Annotated[str | None, typer.Option(help="The reply to explain. Default: the model's own.")] = None,
    model: Annotated[str, typer.Option(metavar="ID", help="A Hugging Face model, or its folder.")] = DEFAULT_MODEL,
    processor: Settings = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="For why.html and why.json.")] = Path("vlmscope-why"),
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest that the model's reply may be.")] = 32,
    frames: Annotated[int | None, typer.Option(min=1, help="How many to take of a video, evenly spaced.")] = None,
    method: Annotated[str | None, typer.Option("--map", help="The map that proposes regions, such as lens.")] = None,
    device: Device = None,
    device_map: DeviceMap = None,
    dtype: Dtype = None,
    quantization: Quantization = None,
    trust_remote_code: Trust = False,
    path: Paths = None,
) -> None:
    """Explain one reply: how much each word depends on the picture, where, and through which heads."""
    options = dict(locals())
    with _plain_errors():
        loading = _loading(options)
        from vlmscope.cli.why_request import explained
        from vlmscope.report import write_why

        found = explained(pictures, prompt, answer, frames, method, max_new_tokens, model, loading)
        page = write_why(found, out, typer.echo)
    typer.echo(f"{found.sample.text('response', 0)}\n\n{found}\n\nWrote {page} and why.json.")


@app.command()
def study(
    manifest: Annotated[
        str | None,
        typer.Argument(
            metavar="[MANIFEST]",
            help="A table of images and labels, a folder per class, or drawn scenes: presence-1 (the default), "
            "presence-2, count-1, count-2, spatial-1, spatial-2, orientation-1 or orientation-2.",
        ),
    ] = None,
    model: Annotated[str, typer.Option(metavar="ID", help="A Hugging Face model, or its folder.")] = DEFAULT_MODEL,
    prompt: Annotated[
        str | None, typer.Option(help="The question, for rows that have none. With {column} in it, for all rows.")
    ] = None,
    label: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="Labels, or masks or depth maps. Default: label, mask or depth."),
    ] = None,
    processor: Settings = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the report, and runs to resume from.")] = Path(
        "vlmscope-report"
    ),
    seed: Annotated[int, typer.Option(min=0, help="For the split, the controls and the intervals.")] = 0,
    remote: Annotated[
        bool, typer.Option("--remote", help="Run on the NDIF server in nnsight's configuration, or in NDIF_HOST.")
    ] = False,
    causal_samples: Annotated[
        int | None, typer.Option(min=2, help="The most test samples to intervene on. Default: 128, or 8 for maps.")
    ] = None,
    images: Annotated[Path | None, _option("Data", "The pictures' folder, if not the manifest's.", "DIR")] = None,
    image_column: Annotated[
        list[str] | None, _option("Data", "If the pictures' has an unusual name.", "COLUMN")
    ] = None,
    prompt_column: Annotated[str | None, _option("Data", "If the questions' has an unusual name.", "COLUMN")] = None,
    names: Annotated[str | None, _option("Data", "For a file with no header, or a folder's levels.", "A,B,C")] = None,
    join: Annotated[
        Path | None, _option("Data", "A second table to take columns from, such as labels.", "FILE")
    ] = None,
    on: Annotated[str, _option("Data", "The column that matches its rows with the manifest's.", "COLUMN")] = "id",
    where: Annotated[list[str] | None, _option("Data", "Study only such rows.", "COLUMN=VALUE")] = None,
    drop: Annotated[list[str] | None, _option("Data", "A column to leave out.", "COLUMN")] = None,
    bits: Annotated[int | None, _option("Data", "How many are in use in 16-bit pictures.", min=8, max=16)] = None,
    encoding: Annotated[str | None, _option("Data", "Of a text file, if it is misread.", "NAME")] = None,
    frames: Annotated[int | None, _option("Data", "How many to take of each video, evenly spaced.", min=1)] = None,
    window: Annotated[str | None, _option("Data", "The columns with each clip's seconds.", "START,END")] = None,
    split_by: Annotated[str | None, _option("Data", "Split by this column, such as town.", "COLUMN")] = None,
    test: Annotated[list[str] | None, _option("Data", "A value of that column to test on.", "VALUE")] = None,
    val: Annotated[list[str] | None, _option("Data", "A value of it to validate on.", "VALUE")] = None,
    mirror: Annotated[bool, _option("Data", "Add mirror images, swapping left and right.", None, "--mirror")] = False,
    per_class: Annotated[int | None, _option("Data", "Drawn scenes at each distance. Default: 40.", min=1)] = None,
    distance: Annotated[list[float] | None, _option("Data", "Of drawn scenes. Default: 10 and 30.", "METRES")] = None,
    by: Annotated[str | None, _option("Labels", "Probe each value apart. Default: distance.", "COLUMN")] = None,
    within: Annotated[list[str] | None, _option("Labels", "A nuisance to hold fixed, or none.", "COLUMN")] = None,
    task: Annotated[str | None, _option("Labels", "Whether numbers are for classification or regression.")] = None,
    answer: Annotated[list[str] | None, _option("Labels", "What the model says for a label.", "LABEL=WORD")] = None,
    at: Annotated[float, _option("Labels", "Where left ends, as a share of the width.", min=0, max=1)] = 0.5,
    solver: Annotated[str, _option("Labels", "For the concept's flow: l2 or adamw.")] = "l2",
    also: Annotated[list[str] | None, _option("Labels", "Other data, to check the probes on.", "MANIFEST")] = None,
    compare: Annotated[list[str] | None, _option("Labels", "Another model, to show beside it.", "ID")] = None,
    reduce: Annotated[str | None, _option("Maps", "From pixels to a token: any, majority or mean.")] = None,
    invalid: Annotated[list[float] | None, _option("Maps", "A value that stands for no label.")] = None,
    device: Device = None,
    device_map: DeviceMap = None,
    dtype: Dtype = None,
    quantization: Quantization = None,
    trust_remote_code: Trust = False,
    path: Paths = None,
) -> None:
    """Find where a concept is readable in a model, whether the model uses it, and why it fails."""
    options = dict(locals())
    start = time.monotonic()
    with _plain_errors():
        options |= {"loading": _loading(options), "answer": _pairs(answer)}
        from vlmscope.cli.manifest_request import ManifestRequest
        from vlmscope.cli.study_request import Request
        from vlmscope.report import write_report

        reading = ManifestRequest(**{field.name: options.pop(field.name) for field in fields(ManifestRequest)})
        result = Request(reading=reading, **options).run(typer.echo)
        report = write_report(result, out, typer.echo)
    typer.echo(f"\n{result}\n\nWrote {report} and summary.json in {(time.monotonic() - start) / 60:.1f} min.")
    size = sum(file.stat().st_size for file in (out / "runs").rglob("*")) / 1e9
    typer.echo(f"{out / 'runs'} ({size:.2f} GB) lets the same command resume, and can be deleted.")
    for name, reason in result.skipped.items():
        typer.echo(f"The section {name} could not be done: {reason}", err=True)


@app.command()
def check(
    model: Annotated[str, typer.Argument(help="A Hugging Face model, or its folder.")],
    processor: Settings = None,
    device: Device = None,
    device_map: DeviceMap = None,
    dtype: Dtype = None,
    quantization: Quantization = None,
    trust_remote_code: Trust = False,
    path: Paths = None,
) -> None:
    """Show the sites found in a model, and verify them and its token geometry."""
    options = dict(locals())
    with _plain_errors():
        loading = _loading(options)
        import vlmscope as vs
        from vlmscope import check as checks

        loaded = vs.load(model, **loading)
    typer.echo(checks.describe(loaded))
    failed = False
    for verdict in checks.check(loaded):
        typer.echo(verdict)
        failed |= verdict.passed is False
    raise typer.Exit(int(failed))


def _loading(options: dict[str, Any]) -> dict[str, Any]:
    """Takes the keywords of `vs.load` out of a command's options."""
    names = ("device", "device_map", "dtype", "quantization", "trust_remote_code", "remote")
    given = {name: options.pop(name, None) for name in names}
    given |= {"processor_kwargs": _settings(options.pop("processor")), "paths": _settings(options.pop("path"))}
    return {name: value for name, value in given.items() if value}


def _pairs(pairs: list[str] | None) -> dict[str, str]:
    parsed = {}
    for pair in pairs or []:
        key, _, value = (part.strip() for part in pair.partition("="))
        if not key or not value:
            raise ValueError(f"A setting is KEY=VALUE, as in do_image_splitting=false, not {pair!r}.")
        parsed[key] = value
    return parsed


def _settings(pairs: list[str] | None) -> dict[str, Any]:
    settings = {}
    for key, value in _pairs(pairs).items():
        try:
            settings[key] = yaml.safe_load(value)
        except yaml.YAMLError:
            raise ValueError(f"{key}: {value!r} is not a number, a word, a list or a mapping.") from None
    return settings


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError) as error:
        message = str(error)
        for keyword, option in _AS_OPTIONS.items():
            message = re.sub(keyword, option, message)
        typer.echo(f"Error: {message}", err=True)
        raise typer.Exit(1) from None
