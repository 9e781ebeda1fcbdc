"""Seeded random experiments, made to reach every shortcut of the planner and the places where one must not be taken."""

import random

import torch

import vlmscope as vs
from support.oracle import picture
from vlmscope import ops, tokens


@vs.op
def blend(hidden, amount):
    """Mixes tokens, later ones into earlier ones too, so it would notice being shown only some of them."""
    return hidden + amount * hidden.mean(-2, keepdim=True)


@vs.op
def flatten(pattern, amount):
    return pattern * (1 - amount / 4)


def samples(subject):
    """Pictures that recur, under prompts of different lengths, and donors among which one recurs."""
    wide, tall, other = picture(90, 50, 0), picture(40, 70, 1), picture(90, 50, 4)
    prompts = ["What is this?", "Describe the cat and the dog.", "A cat. Is there a pedestrian ahead?", "What is this?"]
    data = vs.Samples(image=[wide, tall, wide.copy(), other], prompt=prompts, weight=[0.5, 1, -1, 0.5])
    return data, data.assign(image=[other, picture(40, 70, 5), other, wide])


class Dice:
    def __init__(self, subject, seed, generating=False, anatomy=None):
        self.subject, self.generating, self.rng = subject, generating, random.Random(seed)
        self.data, self.donors = samples(subject)
        self.sites = (anatomy or subject.model.anatomy).sites
        kinds = {site.kind for site in self.sites.values()}
        self.parts = [kind for kind in ("q", "k", "v", "scores", "result", "mid", "neurons") if kind in kinds]
        self.towers = ["vision", "llm", "llm"] if subject.oracle.is_vlm else ["vision"]

    def graph(self):
        """Every edit is followed by a read of the output at every token that it could reach."""
        rng, doses = self.rng, vs.Sweep("dose", [0, 0.7, -1.3][: self.rng.choice([2, 3])])
        tower, reads = rng.choice(self.towers), {}
        edits = [self.edit(tower, doses, vs.Sweep("where", self.alike(tower, 2)) if rng.random() < 0.7 else None)]
        for _ in range(rng.choice([0, 1, 1, 2])):
            edits.append(self.edit(rng.choice(self.towers), rng.choice([0.5, 0.5, doses])))
        if rng.random() < 0.3:
            reads["source"] = vs.Read(f"{tower}.0", rng.choice([tokens.at(1), tokens.at(0) | tokens.at(2)]), ops.Mean())
            edits.append(vs.Edit(f"{tower}.1", self.selector(tower), ops.Add(vs.Ref("source"), doses)))
        rng.shuffle(edits)
        for number in range(rng.choice([0, 1, 2])):
            reads[f"read {number}"] = self.read(rng.choice(self.towers))
        steps = tokens.last | tokens.generated if self.generating else tokens.last
        output = vs.Read("logits", steps) if "llm" in self.towers else vs.Read("vision.2", tokens.all, ops.Mean())
        reads |= {} if "llm" in self.towers else {"norm": vs.Read("vision.norm")}
        return vs.Graph(*edits, **reads, output=output)

    def alike(self, tower, count):
        """Sites of one kind and width."""
        kind = self.rng.choice(["stream", "stream", "stream", "pattern", "heads", "after", "part", "part"])
        kind = self.rng.choice([*self.parts]) if kind == "part" else kind
        found = [site for name, site in self.sites.items() if not site.unused and site.kind != "logits"]
        if kind == "after" and tower == "vision" and "llm" in self.towers:
            found = [site for site in found if site.space == "projector"]
        else:
            ports = ["input", "output"] if kind in ("stream", "after") else [kind]
            found = [site for site in found if site.space == tower and site.kind in ports]
        found = [site.name for site in found if site.width == found[0].width]
        return self.rng.sample(found, min(count, len(found)))

    def selector(self, tower):
        if tower == "vision":
            return self.rng.choice([tokens.all, tokens.visual])
        last = tokens.last | tokens.generated if self.generating else tokens.last
        return self.rng.choice([last, last, last | tokens.at(-3), self.subject.seen | last, tokens.all])

    def edit(self, tower, amount, where=None):
        site = self.alike(tower, 1)[0] if where is None else where.values[0]
        selector, width = self.selector(tower), self.sites[site].width
        vector = torch.randn(width or 1, generator=torch.Generator().manual_seed(self.rng.randrange(1000)))
        choices = [ops.Add(vector, amount), ops.ProjectOut(vector, amount), blend(amount)]
        choices.append(ops.Add(vector, vs.Column("weight")) >> ops.Add(vector, amount))
        if not (self.generating and tower == "llm"):
            choices.append(ops.Patch(self.donors, vector, amount))
        op = flatten(amount) if site.endswith(("pattern", "scores")) else self.rng.choice(choices)
        return vs.Edit(site if where is None else where, selector, op)

    def read(self, tower):
        sites = self.alike(tower, 3)
        where = self.rng.choice([sites, sites[0], vs.Sweep(f"at {self.rng.random()}", sites[:2])])
        return vs.Read(where, self.selector(tower), self.rng.choice([None, ops.Norm(), ops.Mean()]))
