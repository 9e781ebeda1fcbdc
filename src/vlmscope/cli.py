"""The command line. Heavy imports wait until a command runs, so that `--help` is instant."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
import yaml

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_MAPS = ("mask", "depth")

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
Settings = Annotated[
    list[str] | None,
    typer.Option("--processor", metavar="KEY=VALUE", help="A processor setting, such as do_image_splitting=false."),
]


@app.callback()
def main() -> None:
    """Causal experiments on vision-language models."""


@app.command()
def study(
    manifest: Annotated[
        Path | None,
        typer.Argument(help="A CSV or JSON file of images and labels, or a folder per class. Default: drawn streets."),
    ] = None,
    model: Annotated[str, typer.Option(metavar="ID", help="A Hugging Face model, or its folder.")] = DEFAULT_MODEL,
    prompt: Annotated[str | None, typer.Option(help="The question, unless the manifest has a prompt column.")] = None,
    label: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="Labels, or masks or depth maps. Default: label, mask or depth."),
    ] = None,
    reduce: Annotated[str | None, typer.Option(help="From a map's pixels to a token: any, majority or mean.")] = None,
    invalid: Annotated[list[float] | None, typer.Option(help="A value in the maps that stands for no label.")] = None,
    processor: Settings = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the report, and runs to resume from.")] = Path(
        "vlmscope-report"
    ),
    seed: Annotated[int, typer.Option(min=0, help="For the split, the controls and the intervals.")] = 0,
) -> None:
    """Find where a concept is readable in a model, and whether the model uses it."""
    with _plain_errors():
        settings = _settings(processor)
        import vlmscope as vs
        from vlmscope.data.maps import is_map
        from vlmscope.report import write_report
        from vlmscope.studies.concept import prepare

        start = time.monotonic()
        data = vs.scenes.pedestrians(seed=seed, maps=label in _MAPS) if manifest is None else vs.Samples.read(manifest)
        data = data.assign(prompt=prompt) if prompt else data
        label = label or next((name for name in ("label", *_MAPS) if name in data), "label")
        if not (dense := any(map(is_map, data.cells(label)))):
            if reduce or invalid:
                raise ValueError(f"--reduce and --invalid are for a column of masks or maps, and {label!r} is not one.")
            prepare(data, label, seed)
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()

        typer.echo(f"Loading {model}")
        loaded = vs.load(model, processor_kwargs=settings)
        images = getattr(loaded.processor, "image_processor", loaded.processor)
        if manifest is None and "do_image_splitting" not in settings and hasattr(images, "do_image_splitting"):
            images.do_image_splitting = False  # The scenes are drawn at one tile's size.
        options: dict[str, Any] = {"seed": seed, "say": typer.echo, "store": out / "runs"}
        result: Any = (
            vs.studies.dense_study(loaded, data, label, reduce, invalid, **options)
            if dense
            else vs.studies.concept_study(loaded, data, label, **options)
        )
        report = write_report(result, out)
    typer.echo(f"\n{result}\n\nWrote {report} and summary.json in {(time.monotonic() - start) / 60:.1f} min.")
    size = sum(file.stat().st_size for file in (out / "runs").rglob("*")) / 1e9
    typer.echo(f"{out / 'runs'} ({size:.2f} GB) lets the same command resume, and can be deleted.")


@app.command()
def check(
    model: Annotated[str, typer.Argument(help="A Hugging Face model, or its folder.")],
    processor: Settings = None,
    path: Annotated[
        list[str] | None, typer.Option(metavar="PART=MODULE", help="Name the vision, projector or llm module yourself.")
    ] = None,
    trust_remote_code: Annotated[bool, typer.Option("--trust-remote-code", help="Run the checkpoint's code.")] = False,
) -> None:
    """Show the sites found in a model, and verify them and its token geometry."""
    with _plain_errors():
        settings, paths = _settings(processor), _settings(path)
        import vlmscope as vs
        from vlmscope import check as checks

        loaded = vs.load(model, processor_kwargs=settings, paths=paths, trust_remote_code=trust_remote_code)
    typer.echo(checks.describe(loaded))
    failed = False
    for verdict in checks.check(loaded):
        typer.echo(verdict)
        failed |= verdict.passed is False
    raise typer.Exit(int(failed))


def _settings(pairs: list[str] | None) -> dict[str, Any]:
    settings = {}
    for pair in pairs or []:
        key, _, value = (part.strip() for part in pair.partition("="))
        if not key or not value:
            raise ValueError(f"A setting is KEY=VALUE, as in do_image_splitting=false, not {pair!r}.")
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
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from None
