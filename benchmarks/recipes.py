"""Run the manual's recipes on SmolVLM and twenty photographs, print their numbers and draw their figures.

DIR is BSDS500's `images/train`. The objects and boxes in `objects.csv` are model-labelled.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from matplotlib.axes import Axes
from PIL import Image
from scipy import stats

import vlmscope as vs
from recipe_pages import PAGES, recipe
from vlmscope import tokens
from vlmscope.studies import toolkit as tk
from vlmscope.studies.toolkit.sites import block_of

ANSWER, CHANGE = "log-odds of Yes", "change in the log-odds of Yes"
COLOURS = [tk.EFFECT, tk.CONTROL, tk.SECOND, tk.THIRD]

WORDS = {
    "person": "man, men, woman, women, people, boy, girl, child, children, lady, skier, monk, individual",
    "bird": "eagle, hawk, roadrunner",
    "boat": "ship, sailboat, yacht, canoe",
    "insect": "ladybug, beetle, bug, ladybird",
    "horse": "pony, mule",
    "building": "house, shed, hut, cabin, barn",
    "tree": "forest",
    "rock": "stone, boulder, pebble",
    "water": "lake, river, sea, ocean, pond",
    "snow": "ice, iceberg, glacier",
    "mountain": "hill",
    "road": "street",
    "car": "truck, vehicle",
    "wolf": "wolves",
    **dict.fromkeys(["bear", "tiger", "fish", "deer", "camel", "dog", "cat", "cow", "bridge", "fence", "bench"], ""),
    **dict.fromkeys(["grass", "flower", "sky", "cloud", "moon", "sun"], ""),
}
"""The objects that CHAIR counts, each with its other names."""


def asking(data: vs.Samples, column: str) -> vs.Samples:
    return data.assign(prompt=[f"Is there a {word} in the image? Answer yes or no." for word in data[column]])


def estimate(values: Any) -> tk.Estimate:
    """The mean over photographs, with Student's interval."""
    mean = float(np.mean(values))
    return tk.Estimate(mean, *stats.t.interval(0.95, len(values) - 1, mean, float(stats.sem(values)) or 1e-12))


def curves(ax: Axes, lines: dict[str, xr.DataArray], **labels: str) -> None:
    """Each `[sample, x]` as its mean with an interval, printed and drawn."""
    for (name, values), colour, shift in zip(lines.items(), cycle(COLOURS), np.arange(len(lines)) * 0.08):
        x = values[values.dims[1]].values
        found = np.array([estimate(column) for column in values.values.T])
        print(
            f"  {labels.get('title', '')} {name}, {len(values)} rows:",
            *map("{}: {:.3g} [{:.3g}, {:.3g}]".format, x, *found.T),
            sep="\n    ",
        )
        if x.dtype.kind in "fi":
            tk.band(ax, x, found, colour, name)
        else:
            ax.errorbar(
                np.arange(len(x)) + shift,
                found[:, 0],
                found[:, 2] - found[:, 0],
                fmt="o",
                ms=5,
                color=colour,
                label=name,
            )
            ax.set_xticks(range(len(x)), x)
            ax.set_xlim(-0.5, len(x) - 0.5)
    ax.set(**labels)


def apart(values: xr.DataArray, dim: str) -> dict[str, xr.DataArray]:
    return {str(label): values.sel({dim: label}) for label in values[dim].values}


def numbered(values: xr.DataArray, dim: str) -> xr.DataArray:
    return values.assign_coords({dim: [block_of(site) for site in values[dim].values]})


def object_ablation(code: Any, model: vs.Model, data: vs.Samples, axes: list[Axes]) -> None:
    answer = code.object_ablation(model, data)
    curves(axes[0], {"": answer[:, 1:] - answer[:, 0].values[:, None]}, title="Mean ablation", ylabel=CHANGE)
    is_one_token = [
        len(model.processor.tokenizer.encode(f" {word}", add_special_tokens=False)) == 1 for word in data["thing"]
    ]
    lens = numbered(code.object_lens(model, data[is_one_token], ["llm.::4", "llm.-1"]), "block")
    curves(axes[1], apart(lens, "region"), title="Logit lens", xlabel="LLM block", ylabel="log-probability of the name")


def information_flow(code: Any, model: vs.Model, data: vs.Samples, axes: list[Axes]) -> None:
    (found := code.information_flow(model, data[:10])).draw(axes)
    print(found.table.round(2).to_string())


def cross_frame_knockout(code: Any, model: vs.Model, data: vs.Samples, axes: list[Axes]) -> None:
    order, cuts = code.cross_frame_knockout(vs.load("HuggingFaceTB/SmolVLM2-500M-Video-Instruct"), code.clips(data))
    cuts.draw(axes)
    print(order, order.table.round(2).to_string(), cuts, cuts.table.round(2).to_string(), sep="\n")


def back_patching(code: Any, model: vs.Model, data: vs.Samples, axes: list[Axes]) -> None:
    (found := code.circuit(model, data[:10], vs.scenes.blanked(data[:10]))).draw(axes[:1])
    axes[0].figure.legends.clear()
    print(found.sentence)
    moves = {f"{late} to {early}": (f"llm.{late}", f"llm.{early}") for late, early in [(8, 4), (16, 12), (24, 16)]}
    present, absent = (code.back_patching(model, asking(data[:10], column), moves) for column in ("thing", "other"))
    lead = present - absent.values
    change = lead[:, 1:] - lead[:, :1].values
    curves(
        axes[1], apart(change, "donor"), xlabel="from block to block", ylabel="change in present less absent (logits)"
    )


def attention_scaling(code: Any, model: vs.Model, data: vs.Samples, axes: list[Axes]) -> None:
    middle = np.array([(box[0] + box[2]) / 2 for box in data["bbox"]])
    prompts = [
        f"Is the {word} on the left or on the right of the image? Answer left or right." for word in data["thing"]
    ]
    sided = data.assign(prompt=prompts, right=np.where(middle < 0.5, "left", "right"))[abs(middle - 0.5) > 0.1]
    both = vs.scenes.mirrored(sided, "right")
    both = both.assign(wrong=np.where(both["right"] == "left", "right", "left"))
    fixed = code.scaled_attention(model, both, vs.Sweep("factor", [0.5, 0.8, 1.0, 1.2, 1.5, 2.0]))
    adaptive = code.adaptive_attention(model, both, threshold=0.4).sel(keys="picture")
    print(
        f"  adaptive: lead {estimate(adaptive.groupby('twin').mean()):.2f}, accuracy {(adaptive > 0).mean().item():.2f}"
    )
    for ax, values, label in zip(
        axes, (fixed, fixed > 0), ("lead of the right side (logits)", "accuracy"), strict=True
    ):
        curves(ax, apart(values.groupby("twin").mean(), "keys"), xlabel="factor on the scores", ylabel=label)


def two_tower_steering(code: Any, model: vs.Model, data: vs.Samples, axes: list[Axes]) -> None:
    rng, fitting, tested = np.random.default_rng(0), data[:12], data[12:18]
    pictures = [np.asarray(Image.open(file).resize((512, 512))) for file in fitting["image"]]
    masked = [picture * np.kron(rng.random((32, 32, 1)) < 0.5, np.ones((16, 16, 1), np.uint8)) for picture in pictures]
    pairs = list(zip(fitting["thing"], fitting["other"], strict=True))
    fitting = fitting.assign(
        prompt="Describe this picture.",
        truthful=[f"There is a {thing} in this picture." for thing, _ in pairs],
        hallucinated=[f"There is a {thing} and a {other} in this picture." for thing, other in pairs],
    )
    shifts = code.shifts(model, fitting, fitting.assign(image=masked), "vision.10", "llm.16")
    both = tested[np.arange(len(tested)).repeat(2)]
    both = asking(both.assign(word=np.where(np.arange(len(both)) % 2, both["other"], both["thing"])), "word")
    found = code.steered(model, both, shifts, (0, 0.5, 1), max_new_tokens=2)
    print(
        "  Greedy answers that are Yes, by direction and strength:", found["text"].str.startswith("Yes").values.sum(0)
    )
    for ax, answer, title in zip(
        axes, (found["answer"][::2], found["answer"][1::2]), ("Present", "Absent"), strict=True
    ):
        print(f"  {title}, unsteered: {answer[:, 0, 0].values.round(1)}")
        curves(
            ax,
            apart(answer - answer.sel(strength=0), "direction"),
            title=f"{title} objects",
            xlabel="strength",
            ylabel=CHANGE,
        )


def attention_sinks(code: Any, model: vs.Model, data: vs.Samples, axes: list[Axes]) -> None:
    scores, attention, damage = code.attention_sinks(model, data, "llm.12")
    print(f"  Sink scores: median {scores.median().item():.1f}, largest {scores.max().item():.1f}")
    curves(axes[0], {"": attention}, title="Attention drawn by three tokens", ylabel="share of the text's attention")
    curves(axes[1], {"": damage}, title="Damage of hiding them", ylabel="KL divergence (nats)")


def localisation_heads(code: Any, model: vs.Model, data: vs.Samples, axes: list[Axes]) -> None:
    chosen, inside, area = code.localisation_heads(model, data)
    shares, (ax,) = inside.mean("sample").to_series(), axes
    ax.hist(shares, 40, color=tk.CONTROL, label="all heads")
    ax.plot(shares[chosen], np.ones(len(chosen)), "v", ms=9, color=tk.EFFECT, label="chosen on other pictures")
    ax.axvline(area.mean(), linestyle="--", color="black", label="the box's share of the tokens")
    ax.set(xlabel="share of a head's attention to the picture that lies in the box", ylabel="heads")
    print(f"  chosen {shares[chosen].astype(float).round(2).to_dict()}; the box's share {area.mean().item():.2f}")
    print(f"  all heads {shares.mean():.2f}, and the best {shares.max():.2f} at {shares.idxmax()}")


def head_patching(code: Any, model: vs.Model, data: vs.Samples, axes: list[Axes]) -> None:
    effects = code.head_effects(model, data[:6])
    print(effects.corr().round(2), effects.mean(axis=1).nlargest(3).round(2), sep="\n")
    for ax, kind in zip(axes, ("text", "image"), strict=True):
        ax.plot(effects["image", 0], effects[kind, 1], "o", color=tk.EFFECT if kind == "text" else tk.CONTROL)
        ax.set(xlabel="image counterfactuals, first half", ylabel=f"{kind} counterfactuals, second half")
        ax.set_title(f"Each head's share: r = {effects['image', 0].corr(effects[kind, 1]):.2f}")


def sae_clamping(code: Any, model: vs.Model, data: vs.Samples, axes: list[Axes]) -> None:
    import sae_lens

    torch.manual_seed(0)
    site, steps = "vision.norm", 1500
    acts = torch.tensor(model.run(vs.Graph(x=vs.Read(site, tokens.visual)), data)["x"].values).flatten(0, 1)
    training = sae_lens.TopKTrainingSAE(sae_lens.TopKTrainingSAEConfig(d_in=acts.shape[1], d_sae=512, k=8))
    settings = sae_lens.config.SAETrainerConfig(
        total_training_samples=256 * steps, train_batch_size_samples=256, lr=1e-3, lr_end=1e-4
    )
    batches = (acts[torch.randint(len(acts), (256,))] for _ in range(2 * steps))
    with tempfile.TemporaryDirectory() as folder:
        sae_lens.SAETrainer(settings, training, batches).fit().save_inference_model(folder)
        sae = vs.load_sae(folder)
    for ax, thing in zip(axes, ("tiger", "boat"), strict=True):
        order = code.preferred_latents(model, data, site, sae, thing)
        with torch.no_grad():
            largest = sae.encode(acts)[:, order[0]].max().item()
        others = np.random.default_rng(0).choice(order[1:], 4, replace=False).tolist()
        without = asking(data[data["thing"] != thing][:6].assign(word=thing), "word")
        answer = code.clamped(model, without, site, sae, [order[0], *others], [0.0, largest / 2, largest])
        answer = answer.assign_coords(value=[0, 0.5, 1])
        lines = {"the chosen latent": answer[:, 0], "mean of four others": answer[:, 1:].mean("latent")}
        curves(ax, lines, title=f"Is there a {thing}?", xlabel="value, over the chosen latent's largest", ylabel=ANSWER)


def relative_attention(code: Any, model: vs.Model, data: vs.Samples, axes: list[Axes]) -> None:
    data = data.assign(
        prompt=[f"What is the color of the {word}? Answer with a single word." for word in data["thing"]]
    )
    maps = code.attention_maps(model, data, "llm.1::2.pattern")
    lines = {name: numbered(code.enrichment(model, data, values), "site") for name, values in maps.items()}
    curves(axes[0], lines, xlabel="LLM block", ylabel="box's mean over the picture's")
    axes[0].axhline(1, color="black", linewidth=0.6)


def project_away(code: Any, model: vs.Model, data: vs.Samples, axes: list[Axes]) -> None:
    for ax, column, title in zip(axes, ("other", "thing"), ("Absent objects", "Present objects"), strict=True):
        answer = code.project_away(model, asking(data[:12], column), column, "llm.12", (0, 1, 4))
        print(f"  {title}: Yes for {(answer[:, 0, 0] > 0).sum().item()} of {len(answer)}")
        curves(ax, apart(answer - answer.sel(dose=0), "word"), title=title, xlabel="dose", ylabel=CHANGE)


def judged(study: Any, model: vs.Model, data: vs.Samples, axes: list[Axes], **settings: Any) -> None:
    data = data.assign(prompt="Describe this picture in detail.")
    found = study(model, data, vs.studies.chair(WORDS), max_new_tokens=64, **settings)
    found.draw(axes)
    print(found.sentence, found.table.round(3).to_string(), sep="\n")
    print(*(f"{arm}: {texts.values.reshape(len(data), -1)[:2, -1]}" for arm, texts in found.texts.items()), sep="\n")


def contrastive_decoding(code: Any, model: vs.Model, data: vs.Samples, axes: list[Axes]) -> None:
    judged(code.contrastive_decoding, model, data, axes, do_sample=True, num_return_sequences=2)


def attention_boosting(code: Any, model: vs.Model, data: vs.Samples, axes: list[Axes]) -> None:
    judged(code.attention_boosting, model, data, axes)


def layer_correction(code: Any, model: vs.Model, data: vs.Samples, axes: list[Axes]) -> None:
    judged(code.layer_correction, model, data, axes)


def token_pruning(code: Any, model: vs.Model, data: vs.Samples, axes: list[Axes]) -> None:
    both = data[np.arange(len(data)).repeat(2)]
    is_absent = np.arange(len(both)) % 2
    both = asking(both.assign(word=np.where(is_absent, both["other"], both["thing"])), "word")
    both = both.assign(right=np.where(is_absent, "No", "Yes"), wrong=np.where(is_absent, "Yes", "No"))
    leads = code.token_pruning(model, both, (1, 4, 8, 16, 32, 48))
    whole = model.run(vs.Graph(right=code.RIGHT), both)["right"]
    for ax, is_accuracy in zip(axes, (True, False), strict=True):
        values = {name: lead > 0 if is_accuracy else lead for name, lead in (leads | {"": whole}).items()}
        by_picture = {name: value.groupby("image").mean() for name, value in values.items()}
        unedited = by_picture.pop("")
        label = "accuracy" if is_accuracy else "lead of the right answer (logits)"
        curves(ax, by_picture, xlabel="visual tokens kept, of 64", ylabel=label)
        ax.axhline(unedited.mean(), color="black", linestyle="--", label="all tokens")
        gain = by_picture["by attention"] - by_picture["at random"].values
        print(f"  {label} with all tokens: {estimate(unedited):.2f}")
        print(f"  by attention, less at random: {estimate(gain.mean('kept')):.2f}")
    print(model.explain(code.pruning(tokens.some, [16], "llm.1"), both))


FIGURES: dict[Callable[..., None], int] = {
    **dict.fromkeys([object_ablation, information_flow, back_patching, attention_scaling, two_tower_steering], 2),
    **dict.fromkeys([attention_sinks, head_patching, sae_clamping, project_away, cross_frame_knockout], 2),
    **dict.fromkeys([localisation_heads, relative_attention], 1),
    **dict.fromkeys([contrastive_decoding, attention_boosting, layer_correction], 4),
    token_pruning: 2,
}
"""Each recipe's function, with its number of panels."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--photos", type=Path, required=True, metavar="DIR")
    parser.add_argument("--out", type=Path, default=PAGES.parent / "figures", metavar="DIR")
    parser.add_argument("only", nargs="*", help="The names of some recipes' pages.")
    options, table = parser.parse_args(), pd.read_csv(Path(__file__).with_name("objects.csv"))
    columns = {
        "thing": table["thing"],
        "other": table["other"],
        "objects": table["objects"],
        "bbox": table[["x0", "y0", "x1", "y1"]].values.tolist(),
        "bbox_format": "xyxy",
    }
    data = asking(vs.Samples(image=[options.photos / name for name in table["image"]], **columns), "thing")
    model = vs.load("HuggingFaceTB/SmolVLM-256M-Instruct", processor_kwargs={"do_image_splitting": False})
    for draw, panels in FIGURES.items():
        if (name := draw.__name__.replace("_", "-")) in (options.only or [name]):
            print(name)
            start = time.monotonic()
            with tk.canvas(None, (1, panels), (9, 3.2)) as axes:
                draw(recipe(name), model, data, axes)
                if not axes[0].figure.legends and any(ax.get_legend_handles_labels()[0] for ax in axes):
                    tk.legend_below(axes)
                axes[0].figure.savefig(options.out / f"{name}.png", dpi=100)
            print(f"  {time.monotonic() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
