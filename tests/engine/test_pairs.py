"""Every pair of features equals plain PyTorch, or is refused for a reason that lies in the problem.

A feature adds to an experiment twice: in vlmscope's terms, and as a function of a plain pass. They meet because they
build on one another. Every edit takes the tokens that the selectors have chosen, and the gradient, the baseline and the
loss are of whichever outcomes there are.
"""

import itertools
import operator
from dataclasses import replace
from functools import cache, reduce

import numpy as np
import pytest
import torch

import vlmscope as vs
from support import families, tiny
from support.oracle import Oracle, Paths, picture
from support.plain_runs import Pass, PlainEdit, Prompt
from vlmscope import Baseline, Column, Edit, Grad, Graph, Read, Ref, Run, Sweep, ops, tokens

STEPS = tokens.last | tokens.generated
U, V, W = torch.randn(3, 32, generator=torch.Generator().manual_seed(0))
NEW_TOKENS = 3
PROMPTS = ["What is this? A cat.", "Describe the cat and the dog. Is there a cat?"]
OTHER_PROMPTS = ["What is this? A dog.", "Describe the dog and the cat. Is there a cat?"]
RESPONSES = ["the dog", "Yes the cat"]
WORDS = [" cat", " dog", " Yes", " No", " the", " this"]
HEADS = [[3], [0, 2]]
FEATURES = {}


@cache
def subject(sees, seed=0, watches=False):
    if sees:
        hf, processor = tiny.smolvlm(seed) if watches else tiny.idefics3(seed)
        paths = families.IDEFICS
    else:
        hf, processor = tiny.language_model(seed=seed)
        paths = {"llm": Paths("model.layers", "model.norm")}
    return vs.wrap(hf.requires_grad_(False), processor), Oracle(hf, processor, paths)


@vs.op
def squashed(value):
    return value.tanh()


@vs.op
def less(value, other):
    return value - other


@vs.op
def centred(hidden):
    return hidden - 0.5 * hidden.mean(-2, keepdim=True)


class Experiment:
    def __init__(self, names):
        self.names = names
        self.sees = "language model" not in names
        self.watches = "video" in names
        self.model, self.oracle = subject(self.sees, watches=self.watches)
        self.data = self.table([picture(60, 30, 0), picture(30, 30, 1)], PROMPTS)
        self.seen = tokens.visual if self.sees else tokens.text
        self.seen_kind = "visual" if self.sees else "text"
        self.generates = bool({"generate", "answer at every step", "written word", "draws"} & set(names))
        if "likelihood" in names and not self.generates:
            response(self)
        self.options = {}
        self.doses = [None]
        self.where = [(STEPS, lambda run, edit: run.steps)]
        self.edits = []
        """Each as a function of the selector, with its plain twin."""
        self.needed = {}
        self.reads = {}
        self.outcomes = {}
        """The reads of one number, each as its tokens, its op and its plain twin."""

        first, second = self.ids(" Yes") + self.ids(" No")
        self.answer_tokens = tokens.last
        self.answer_op = ops.LogitDiff(first, second)
        self.answer_at = lambda run, position: run.logits[position, first] - run.logits[position, second]
        self.after_answer = []
        for name, feature in FEATURES.items():
            if name in names:
                feature(self)

    def table(self, pictures, prompts):
        if self.sees and self.watches:
            clips = [vs.Clip([one, one.rotate(180)], fps=1) for one in pictures]
            return vs.Samples(video=clips, prompt=prompts, size=[0.5, -1], heads=HEADS)
        return vs.Samples(image=pictures if self.sees else None, prompt=prompts, size=[0.5, -1], heads=HEADS)

    def ids(self, text):
        return self.model.processor.tokenizer.encode(text, add_special_tokens=False)

    def prompt(self, data, row, oracle=None):
        oracle = oracle or self.oracle
        if self.sees:
            inputs = oracle.encode(data, [row])
        else:
            chat = [{"role": "user", "content": data.cells("prompt")[row]}]
            inputs = oracle.processor.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        response = tuple(self.ids(f" {data.cells('response')[row]}")) if "response" in data else ()
        if response and "processed inputs" in self.names:
            return Prompt(oracle, {**inputs, "input_ids": torch.tensor([[*inputs["input_ids"][0], *response]])}, row)
        return Prompt(oracle, dict(inputs), row, response)

    @property
    def selector(self):
        return reduce(operator.or_, (selector for selector, _ in self.where))

    def mask(self, run, edit=None):
        return torch.stack([mask(run, edit) for _, mask in self.where]).any(0)

    def add_edit(self, site, op, plain, **units):
        """`plain` takes the pass and the edit, and returns a function of the whole activation."""

        def masked(run, edit):
            mask, change = self.mask(run, edit), plain(run, edit)
            return lambda hidden: torch.where(mask[:, None], change(hidden), hidden)

        self.edits.append((Edit(site, self.selector, op, **units), PlainEdit(site, masked)))

    def add_patch(self, donors, other_pass):
        def patch(run, edit):
            theirs = other_pass(run, edit).seen("llm.1").detach()
            return lambda hidden: torch.lerp(hidden, theirs, 0.6)

        self.add_edit("llm.1", ops.Patch(donors, dose=0.6), patch)

    def add_read(self, name, read, plain):
        self.reads[name] = read, plain

    def answer(self, run):
        positions = run.steps.nonzero().ravel().tolist() if self.answer_tokens == STEPS else [run.last]
        return self.finished(sum(self.answer_at(run, position) for position in positions))

    def finished(self, value):
        return value.tanh() if self.after_answer else value

    def answer_read(self, *later):
        op = self.answer_op >> ops.Sum()
        for one in (*self.after_answer, *later):
            op = op >> one
        return Read("logits", self.answer_tokens, op)


def feature(function):
    FEATURES[function.__name__.replace("_", " ")] = function
    return function


# What is called, and on what. These come first, since the others go by them.


@feature
def language_model(experiment):
    assert "vision" not in experiment.oracle.paths


@feature
def video(experiment):
    """The experiment has taken a model and a table with clips."""


@feature
def generate(experiment):
    assert experiment.generates


@feature
def response(experiment):
    experiment.data = experiment.data.assign(response=RESPONSES)


@feature
def processed_inputs(experiment):
    experiment.options["encodes"] = True


@feature
def no_planner(experiment):
    experiment.options["planner"] = False


@feature
def store(experiment):
    experiment.options["store"] = True


@feature
def long_answer(experiment):
    zebra, hydrant = tuple(experiment.ids(" zebra")[:3]), tuple(experiment.ids(" the hydrant")[:3])
    experiment.answer_op = ops.LogitDiff([ops.Tokens(zebra), ops.Tokens(hydrant)], [hydrant[0]])

    def log_prob(run, position, form):
        steps = run.continued(position, form[:-1]).logits[-len(form) :].log_softmax(-1)
        return steps[range(len(form)), form].sum()

    def difference(run, position):
        first, second, shorter = (log_prob(run, position, form) for form in (zebra, hydrant, hydrant[:1]))
        return torch.logaddexp(first, second) - (shorter.exp() - second.exp()).log()

    experiment.answer_at = difference


@feature
def answer_at_every_step(experiment):
    experiment.answer_tokens = STEPS


@feature
def op_after_the_answer(experiment):
    experiment.after_answer = [squashed]


# Which tokens the edits and a read take.


def best(values, allowed, count):
    return torch.zeros_like(allowed).index_fill(0, values.where(allowed, -torch.inf).topk(count).indices, True)


@feature
def top_by_ref(experiment):
    experiment.needed["norms"] = Read("llm.0", experiment.seen & ~tokens.last, ops.Dot(U))

    def mask(run, edit):
        allowed = run.of_kind(experiment.seen_kind) & (torch.arange(len(run.ids)) != run.last)
        return best(run.up_to("llm.0").seen("llm.0")[0] @ U, allowed, 2)

    experiment.where.append((tokens.top(Ref("norms"), 2), mask))


@feature
def above_by_baseline(experiment):
    def mask(run, edit):
        return (run.before(edit).seen("llm.2")[0] @ V > 0) & ~run.of_kind("answer")

    experiment.where.append((tokens.above(Baseline(Read("llm.2", tokens.all, ops.Dot(V))), 0), mask))


@feature
def values_of_the_other_tower(experiment):
    experiment.needed["patches"] = Read("vision.0", tokens.visual, ops.Norm())

    def mask(run, edit):
        # Each of the LLM's tokens is 2 x 2 of a tile's 4 x 4 patches.
        norms = run.up_to("vision.0").seen("vision.0").norm(dim=-1).reshape(-1, 1, 4, 4)
        values = torch.zeros(len(run.ids))
        values[run.of_kind("visual")] = torch.nn.functional.avg_pool2d(norms, 2).ravel().detach()
        return best(values, run.of_kind("visual"), 3)

    experiment.where.append((tokens.top(Ref("patches"), 3), mask))


@feature
def word_in_the_prompt(experiment):
    (cat,) = experiment.ids(" cat")
    selector = tokens.predicting(tokens.word("cat") & tokens.text)

    def mask(run, edit):
        is_word = (torch.tensor(run.ids) == cat) & run.of_kind("text")
        return is_word.roll(-1)

    experiment.where.append((selector, mask))


# Edits.


def donor_table(experiment, rows):
    pictures = [picture(60, 30, 2), picture(30, 30, 3)]
    # A donor goes by its own words, so those must then be the recipient's.
    prompts = PROMPTS if experiment.sees or "word in the prompt" in experiment.names else OTHER_PROMPTS
    table = experiment.table(pictures, prompts)
    table = table.assign(response=RESPONSES) if "response" in experiment.data else table
    return table[rows]


@feature
def one_donor(experiment):
    # One donor lines up with both rows only if those have the same shape.
    alike = experiment.table([picture(60, 30, 0), picture(60, 30, 1)], PROMPTS)
    shown = {name: alike.cells(name) for name in ("image", "video") if name in alike}
    experiment.data = experiment.data[[0, 0]].assign(**shown, size=[0.5, -1], heads=HEADS)
    donor = donor_table(experiment, [0])
    experiment.add_patch(donor, lambda run, edit: replace(run.before(edit), prompt=experiment.prompt(donor, 0)))


@feature
def donors(experiment):
    table = donor_table(experiment, [0, 0] if "one donor" in experiment.names else [0, 1])
    given = experiment.model.encode(table) if "processed inputs" in experiment.names else table
    experiment.add_patch(
        given, lambda run, edit: replace(run.before(edit), prompt=experiment.prompt(table, run.prompt.row))
    )


@feature
def run_under_edits(experiment):
    def halve(run, edit):
        mask = run.of_kind(experiment.seen_kind, "generated", "answer")[:, None]
        return lambda hidden: torch.where(mask, hidden / 2, hidden)

    def other_pass(run, edit):
        earlier = run.before(edit)
        return replace(earlier, edits=(*earlier.edits, PlainEdit("llm.0", halve)))

    halved = Graph(Edit("llm.0", experiment.seen | tokens.generated, ops.Scale(0.5)))
    experiment.add_patch(Run(graph=halved), other_pass)


@feature
def run_of_another_model(experiment):
    model, oracle = subject(experiment.sees, 1, experiment.watches)
    experiment.add_patch(
        Run(model=model), lambda run, edit: replace(run, prompt=replace(run.prompt, oracle=oracle), edits=())
    )


@feature
def baseline_in_an_edit(experiment):
    def pull(run, edit):
        later = run.before(edit).seen("llm.2").detach()
        return lambda hidden: torch.lerp(hidden, later, 0.3)

    experiment.add_edit("llm.1", ops.Patch(Run(), dose=0.3, site="llm.2"), pull)


@feature
def ref_in_an_edit(experiment):
    experiment.needed["push"] = Read("llm.0", STEPS, ops.Mean())

    def push(run, edit):
        def change(hidden):
            # The prompt's tokens see its last one, and each later token sees itself.
            sources = torch.where(run.of_kind("generated", "answer"), torch.arange(len(run.ids)), run.last)
            return hidden + 0.5 * run.seen("llm.0")[:, sources]

        return change

    experiment.add_edit("llm.1", ops.Add(Ref("push"), 0.5), push)


@feature
def answer_as_a_baseline_in_an_edit(experiment):
    def push(run, edit):
        earlier = run.before(edit).own()
        sizes = torch.full((len(run.ids), 1), experiment.answer(replace(earlier, generated=())).item())
        # A read that takes generated tokens gives each its own value.
        for position in range(run.last + 1, len(run.ids)) if experiment.answer_tokens == STEPS else ():
            sizes[position] = experiment.finished(experiment.answer_at(run.before(edit), position)).item()
        return lambda hidden: hidden + sizes * 0.2 * W

    experiment.add_edit("llm.1", ops.Add(0.2 * W, scale=Baseline(experiment.answer_read())), push)


@feature
def gradient_as_a_baseline_in_an_edit(experiment):
    experiment.needed["outcome"] = experiment.answer_read()

    def push(run, edit):
        earlier = replace(run.before(edit).own(), generated=())
        gradient = gradient_of(experiment.answer, earlier, "llm.1")[earlier.last]
        return lambda hidden: hidden + gradient

    experiment.add_edit("llm.1", ops.Add(Baseline(Grad("llm.1", tokens.last, of="outcome"))), push)


@feature
def column_in_an_op(experiment):
    sizes = [0.5, -1]
    experiment.add_edit(
        "llm.1", ops.Add(W, Column("size")), lambda run, edit: lambda hidden: hidden + sizes[run.prompt.row] * W
    )


@feature
def column_of_heads(experiment):
    def silence(run, edit):
        is_silenced = torch.isin(torch.arange(4), torch.tensor(HEADS[run.prompt.row]))
        return lambda heads: heads * ~is_silenced[:, None, None, None]

    experiment.add_edit("llm.2.heads", ops.Zero(), silence, heads=Column("heads"))


@feature
def op_that_mixes_tokens(experiment):
    def centre(run, edit):
        is_later = run.of_kind("generated", "answer")
        in_prompt = experiment.mask(run, edit) & ~is_later

        def change(hidden):
            means = torch.where(is_later[:, None], hidden, hidden[:, in_prompt].mean(1, keepdim=True))
            return hidden - 0.5 * means

        return change

    experiment.add_edit("llm.1", centred, centre)


@feature
def edit_of_the_vision_tower(experiment):
    vector = W[:24]
    plain = PlainEdit("vision.0", lambda run, edit: lambda hidden: hidden + vector)
    experiment.edits.append((Edit("vision.0", tokens.all, ops.Add(vector)), plain))


@feature
def contrast(experiment):
    def push(run, edit):
        return lambda hidden: hidden + run.steps[:, None] * W

    def away(run, edit):
        earlier = run.before(edit)
        other = replace(earlier, edits=(*earlier.edits, PlainEdit("llm.2", push))).logits.detach()
        return lambda logits: logits + 0.7 * (logits - other)

    pushed = Run(graph=Graph(Edit("llm.2", STEPS, ops.Add(W))))
    experiment.add_edit("logits", ops.Contrast(pushed, dose=0.7, cutoff=0), away)


@feature
def dropped_token(experiment):
    def hide(run, edit):
        is_left = torch.arange(len(run.ids)) != 6
        return lambda pattern: torch.nn.functional.normalize(pattern * is_left, p=1, dim=-1)

    experiment.edits.append((Edit("llm.2", tokens.at(6), ops.Drop()), PlainEdit("llm.3.pattern", hide)))


@feature
def edited_model(experiment):
    experiment.add_edit("llm.1", ops.Scale(1.3), lambda run, edit: lambda hidden: 1.3 * hidden)
    experiment.edits = [(edit, replace(plain, is_standing=True)) for edit, plain in experiment.edits]


@feature
def sweep(experiment):
    experiment.doses = [vs.UNEDITED, 2.0]


@feature
def fit(experiment):
    experiment.options["fits"] = True


# Reads.


@feature
def likelihood(experiment):
    is_written = experiment.generates

    def total(run):
        ids = torch.tensor([*run.ids, *experiment.final_token])
        is_scored = run.of_kind("generated" if is_written else "response")
        positions = [*is_scored.nonzero().ravel().tolist(), *[len(run.ids)] * bool(is_written)]
        return sum(run.logits[position - 1].log_softmax(-1)[ids[position]] for position in positions)

    where = tokens.generated if is_written else tokens.response
    experiment.outcomes["said"] = Read("logits", where, ops.LogLikelihood() >> ops.Sum()), total


@feature
def divergence(experiment):
    def total(run):
        plain = run.before().logits[run.steps].detach().log_softmax(-1)
        return (plain.exp() * (plain - run.logits[run.steps].log_softmax(-1))).sum()

    experiment.outcomes["moved"] = Read("logits", STEPS, ops.KL() >> ops.Sum()), total


@feature
def lens(experiment):
    hf = experiment.oracle.hf
    norm = hf.get_submodule(experiment.oracle.paths["llm"].norm)

    def total(run):
        return hf.lm_head(norm(run.seen("llm.2")[0, run.steps])).log_softmax(-1)[:, 10].sum()

    experiment.outcomes["early"] = Read("llm.2", STEPS, ops.Lens() >> ops.LogProbs([10]) >> ops.Sum()), total


@feature
def draws(experiment):
    # With only the likeliest token left, each draw is the greedy text.
    experiment.options |= {"do_sample": True, "top_k": 1, "num_return_sequences": 2, "seed": 0}


@feature
def written_word(experiment):
    experiment.options["skip_empty"] = True


@feature
def answer_as_a_ref(experiment):
    read = experiment.answer_read(ops.Reduce("... ->", "sum"), squashed, less(Ref("answer")))
    experiment.add_read("by_ref", read, lambda run: experiment.answer(run).tanh() - experiment.answer(run))


@feature
def answer_as_a_baseline(experiment):
    read = experiment.answer_read(less(Baseline("answer")))
    experiment.add_read("gain", read, lambda run: experiment.answer(run) - experiment.answer(run.before()))


@feature
def attention(experiment):
    def to_what_is_seen(run):
        rows = []
        edit = PlainEdit("llm.3.pattern", lambda run, edit: lambda pattern: rows.append(pattern) or pattern)
        replace(run, edits=(*run.edits, edit)).logits  # noqa: B018 - runs the pass
        return rows[0][0][:, run.steps][..., run.of_kind(experiment.seen_kind)].sum()

    experiment.add_read("attention", Read("llm.3.pattern", STEPS, ops.Sum(), keys=experiment.seen), to_what_is_seen)


@feature
def gradient(experiment):
    experiment.options["differentiates"] = True


def gradient_of(outcome, run, site):
    """Add one offset to the site in the pass and in every continuation of it, and differentiate by that."""
    offset = torch.zeros(len(run.ids), 32, requires_grad=True)

    def shift(continued, edit):
        shared = int((~continued.of_kind("answer")).sum())
        agreeing = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(continued.ids, run.ids, strict=False))
        # An answer's token is the sample's own if the sample has generated the same one there.
        if continued.keeps_response:
            shared = max(shared, len(list(agreeing)))
        return lambda hidden: hidden + torch.nn.functional.pad(offset[:shared], (0, 0, 0, len(continued.ids) - shared))

    return torch.autograd.grad(outcome(replace(run, edits=(*run.edits, PlainEdit(site, shift)))), offset)[0]


PROCESSED = "processed inputs"
REFUSALS = [
    # A batch that a processor has made has no table, and cannot be split for training.
    ("vs.Samples", {PROCESSED}, {"column in an op", "column of heads", "fit"}),
    ("'response' column", {PROCESSED}, {"likelihood"}),
    # A language model has no vision tower.
    ("no site 'vision.0'", {"language model"}, {"edit of the vision tower", "values of the other tower"}),
    # An edited model runs on any data, with which several donors cannot be paired.
    ("cannot pair 2 donors", {"edited model"}, {"donors"}),
    # An edit cannot wait for tokens that come after it.
    ("before the text is finished", {"answer at every step"}, {"gradient as a baseline in an edit"}),
]


def expected_refusal(pair):
    for message, ones, others in REFUSALS:
        if any(a in ones and b in others for a, b in (pair, pair[::-1])):
            return message
    return None


@pytest.mark.parametrize("pair", itertools.combinations(FEATURES, 2), ids=" + ".join)
def test_a_pair_of_features_equals_plain_pytorch_or_is_refused_for_a_reason(pair, tmp_path):
    if message := expected_refusal(pair):
        with pytest.raises((ValueError, TypeError), match=message):
            check(pair, tmp_path)
    else:
        check(pair, tmp_path)


@pytest.mark.parametrize("seed", range(20))
def test_many_features_at_once(seed, tmp_path):
    rng = np.random.default_rng(seed)
    names = []
    for name in rng.permutation(list(FEATURES))[:10].tolist():
        if name != PROCESSED and not any(expected_refusal((name, other)) for other in names):
            names.append(name)
    if {"long answer", "answer at every step", "answer as a baseline in an edit"} <= set(names):
        names.remove("long answer")  # Each of its tokens would need an answer of its own scored first.
    check(names, tmp_path)


def check(names, folder):
    experiment = Experiment(names)
    options = experiment.options
    graph, model, plain_edits, reads = assembled(experiment)
    data = model.encode(experiment.data) if options.pop("encodes", False) else experiment.data

    def first_pass(row, dose, learned, is_prefill):
        edits = tuple(edit for edit in plain_edits if edit.is_standing or dose is not vs.UNEDITED)
        dose = dose if isinstance(dose, float) else 1.0
        return Pass(experiment.prompt(experiment.data, row), edits, is_prefill=is_prefill, dose=dose, learned=learned)

    learned = [V] * len(experiment.doses)
    if options.pop("fits", False):
        graph, learned = fitted(experiment, model, graph, data, first_pass, reads)

    allowed = [token for word in WORDS for token in experiment.ids(word)]
    runs = {}
    for row, (point, dose) in itertools.product(range(2), enumerate(experiment.doses)):
        run = first_pass(row, dose, learned[point], is_prefill=experiment.generates)
        reply = run.decoded(NEW_TOKENS, allowed) if experiment.generates else ()
        runs[row, point] = replace(run, generated=reply[:-1]), reply
    if "written word" in names:
        graph += word_read(experiment, runs[0, 0][1][-1], reads)

    if options.pop("store", False):
        options["store"] = folder / "results.zarr"
    if experiment.generates:
        suppressed = sorted(set(range(len(model.processor.tokenizer))) - set(allowed))
        result = model.generate(graph, data, max_new_tokens=NEW_TOKENS, suppress_tokens=suppressed, **options)
    else:
        result = model.run(graph, data, **options)
    compare(experiment, result, runs, reads)


def assembled(experiment):
    """Return the graph, the model, the plain edits, and each read's plain twin."""
    dose = Sweep("dose", experiment.doses) if len(experiment.doses) > 1 else 1.0
    vector = vs.Learn(V, name="vector") if experiment.options.get("fits") else V
    experiment.add_edit(
        "llm.1", ops.Add(vector, dose), lambda run, edit: lambda hidden: hidden + run.dose * run.learned
    )
    outcomes = {"answer": (experiment.answer_read(), experiment.answer)} | experiment.outcomes
    hidden = Read("llm.2", experiment.selector, ops.Mean())
    reads = outcomes | {"hidden": (hidden, lambda run: run.seen("llm.2")[0, experiment.mask(run)].mean(0))}
    reads |= experiment.reads
    for name, (_, outcome) in outcomes.items() if experiment.options.pop("differentiates", False) else ():
        read = Grad("llm.0", experiment.seen | STEPS, ops.Dot(U), of=name)

        def plain(run, outcome=outcome):
            return gradient_of(outcome, run, "llm.0")[run.of_kind(experiment.seen_kind) | run.steps] @ U

        reads[f"gradient of {name}"] = read, plain

    standing = [edit for edit, plain in experiment.edits if plain.is_standing]
    edits = [edit for edit, plain in experiment.edits if not plain.is_standing]
    model = experiment.model.edited(Graph(*standing, **experiment.needed)) if standing else experiment.model
    graph = Graph(*edits, **experiment.needed, **{name: read for name, (read, _) in reads.items()})
    return graph, model, [plain for _, plain in experiment.edits], {name: plain for name, (_, plain) in reads.items()}


def fitted(experiment, model, graph, data, first_pass, reads):
    """Adam's first step goes against the gradient's sign, and the first epoch's loss is that at the start."""
    loss = "moved" if "moved" in reads else "said" if "said" in reads and not experiment.generates else "answer"
    result = model.fit(graph, data, loss, epochs=1, progress=False)
    experiment.final_token = ()
    vectors = []
    for point, dose in zip(result.points(), experiment.doses, strict=True):
        if dose is vs.UNEDITED:
            vectors.append(V)
            continue
        start = V.clone().requires_grad_()
        expected = sum(reads[loss](first_pass(row, dose, start, is_prefill=False)) for row in range(2)) / 2
        (slope,) = torch.autograd.grad(expected, start)
        vectors.append(point.edits[-1].op.vector)
        assert result.training["train"].iloc[-1] == pytest.approx(expected.item(), abs=1e-3)
        is_clear = slope.abs() > 0.02 * slope.abs().max()
        assert (vectors[-1] - V).sign()[is_clear].tolist() == (-slope).sign()[is_clear].tolist()
    return result, vectors


def word_read(experiment, token, reads):
    """Read where the model chose the word that ends the first reply, which other replies may lack."""

    def chose_it(run):
        is_word = torch.tensor([*run.ids, *experiment.final_token]) == token
        positions = is_word[1:] & run.steps
        return run.seen("llm.2")[0, positions].mean(0) if positions.any() else torch.full((32,), torch.nan)

    reads["chose"] = chose_it
    word = tokens.word(experiment.model.processor.tokenizer.decode(token).strip())
    return Graph(chose=Read("llm.2", tokens.predicting(word & tokens.generated), ops.Mean()))


def compare(experiment, result, runs, reads):
    expected = {}
    for at, (run, reply) in runs.items():
        experiment.final_token = reply[-1:]
        expected[at] = {name: plain(run).detach().numpy() for name, plain in reads.items()}
    points = range(len(experiment.doses))
    lacks_word = [row for row in range(2) if all(np.isnan(expected[row, at].get("chose", 0)).all() for at in points)]
    assert list(result.left_out) == lacks_word

    for (row, point), values in expected.items():
        if row in lacks_word:
            continue
        at = {"dose": point} if len(points) > 1 else {}
        at |= {"draw": 1} if "draws" in experiment.names else {}
        if experiment.generates:
            text = experiment.model.processor.tokenizer.decode(runs[row, point][1]).strip()
            assert result["text"].sel(sample=row).isel(at).item() == text
        for name, value in values.items():
            found = result[name].sel(sample=row).isel(at)
            found = found.dropna("token") if "token" in found.dims else found
            np.testing.assert_allclose(found, value, atol=5e-4, rtol=1e-3, err_msg=f"{name} of row {row}")
