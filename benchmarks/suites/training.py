"""The trainer: its overhead, and Balduzzi and Ghifary's (2016) table for War and Peace."""

import math
import os
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import torch

import stqla
from stqla.training import Settings, read_corpus, train
from stqla.training.batches import TrainingWindows
from stqla.training.learner import Learner
from stqla.training.model import count_parameters, fit_budget
from stqla.training.team import Team
from stqla.training.trainer import Trainer

MODELS = {"the defaults": Settings(), "width 46, one-hot": Settings(width=46, one_hot=True)}
TINY_STEPS = 3

PAPER = {"rnn": 1.417, "trnn": 1.409, "lstm": 1.557, "tlstm": 1.432, "gru": 1.503, "tgru": 1.422}
TYPED = ("trnn", "tlstm", "tgru")
RECIPE = Settings(
    layers=2,
    one_hot=True,
    batch=128,
    window=48,
    optimizer="soap",
    momentum=0.95,
    weight_decay=0.025,
)
RATES = (0.005, 0.01, 0.02)
TRIAL_EPOCHS, EPOCHS = 0.5, 18


def trainer(run, cell, model):
    """The real loop runs, with its progress bar, and stopwatches round the model's work."""
    corpus, seconds = read_corpus([run.text] if run.text else []), Counter()
    settings = replace(MODELS[model], steps=TINY_STEPS) if run.tiny else MODELS[model]

    def watch(owner, method):
        original = getattr(owner, method)

        def timed(*args, **kwargs):
            began = perf_counter()
            result = original(*args, **kwargs)
            seconds[method] += perf_counter() - began
            return result

        setattr(owner, method, timed)

    learner = Learner(stqla.load(cell), corpus, settings, Team(torch.device("cpu")))
    learner.advance()  # compiles the kernels, which would flatter the overhead's share
    with TemporaryDirectory() as folder:
        loop = Trainer(learner, corpus, Path(folder))
        watch(learner, "backpropagate")
        watch(learner.optimizer, "step")
        watch(learner.optimizer, "zero_grad")
        watch(loop, "validate")
        watch(loop, "fit")
        loop.fit(quiet=False)
    work = seconds["backpropagate"] + seconds["step"] + seconds["zero_grad"]
    stepping = seconds["fit"] - seconds["validate"]
    return {
        "ms a step": 1000 * stepping / (settings.steps - 1),
        "overhead, %": 100 * (1 - work / stepping),
        "with validation and checkpoints, %": 100 * (1 - work / seconds["fit"]),
    }


def war_and_peace(run):
    """A row for each cell. Models this small use two cores better as two runs than as threads."""
    names = [name for name in PAPER if name in run.cells] or [*PAPER][: 2 if run.tiny else None]
    with (
        TemporaryDirectory() as scratch,
        ProcessPoolExecutor(
            min(run.jobs or os.cpu_count(), len(names)), get_context("spawn")
        ) as pool,
    ):
        work = partial(_tune_and_train, run=replace(run, out=run.out or Path(scratch)))
        runs = dict(zip(names, pool.map(work, names), strict=True))
    run.note(f"Each long run took {EPOCHS * run.effort:g} epochs.")
    for typed in TYPED:
        if typed in runs and typed[1:] in runs:
            losses = {name: runs[name]["test_loss"] or math.inf for name in (typed[1:], typed)}
            winner, loser = sorted(losses, key=losses.get)
            run.note(
                f"{winner} beats {loser} on test loss by {losses[loser] - losses[winner]:.3f}."
            )
    return [_row(name, metrics) for name, metrics in runs.items()]


def _tune_and_train(name, run):
    """All of one cell's work, on one core."""
    torch.set_num_threads(1)
    began, team = perf_counter(), Team(torch.device("cpu"))
    cell, corpus = stqla.load(name), read_corpus([run.text], "byte")
    budget = 4 * 64 * (len(corpus.vocabulary) + 64 + 1)
    sized = fit_budget(cell, corpus.vocabulary, RECIPE, budget, lambda m: count_parameters(m.rnn))
    epoch = TrainingWindows(corpus.train, RECIPE.batch, RECIPE.window).steps_per_epoch

    def plan(rate, epochs):
        steps = TINY_STEPS if run.tiny else math.ceil(epochs * run.effort * epoch)
        return replace(sized, lr=rate, steps=steps)

    def trial(rate):
        learner = Learner(cell, corpus, plan(rate, TRIAL_EPOCHS), team)
        for _ in range(learner.settings.steps):
            learner.advance()
        loss = learner.evaluate(corpus.validation)
        print(f"{name}: rate {rate}, validation loss {loss:.4f}", flush=True)
        return math.inf if math.isnan(loss) else loss

    rate = min(RATES, key=trial)
    metrics = train(cell, corpus, plan(rate, EPOCHS), run.out / name, team=team, quiet=True)
    print(f"{name}: {metrics['status']} after {perf_counter() - began:.0f} s", flush=True)
    return metrics


def _row(name, metrics):
    losses = {key: metrics[f"{key.lower()}_loss"] or math.nan for key in ("Validation", "Test")}
    return {
        "Cell": f"T-{name[1:].upper()}" if name in TYPED else name.upper(),
        "Width": metrics["settings"]["width"],
        "Parameters": f"{metrics['recurrent_parameters']:,}",
        "Rate": str(metrics["settings"]["lr"]),
        **{key: f"{loss:.3f}" for key, loss in (losses | {"Paper": PAPER[name]}).items()},
    }
