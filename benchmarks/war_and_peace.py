"""Balduzzi and Ghifary's (2016) War and Peace table: three classical cells and their typed forms.

python benchmarks/war_and_peace.py war-and-peace.txt [--effort 4] [--out DIR]

Bytes in, one-hot, split 80/10/10, two layers, each model with about as many recurrent parameters
as a one-layer LSTM of width 64. Every cell gets the same budget: a short trial at each learning
rate, then one long run at the rate that did best on the validation split.
"""

import argparse
import math
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import torch

import stqla
from stqla.training import Settings, read_corpus, report, train
from stqla.training.batches import TrainingWindows
from stqla.training.learner import Learner
from stqla.training.model import count_parameters, fit_budget
from stqla.training.team import Team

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


def tune_and_train(name, text, effort, out):
    """All of one cell's work, on one core."""
    torch.set_num_threads(1)
    began, team = perf_counter(), Team(torch.device("cpu"))
    cell, corpus = stqla.load(name), read_corpus([text], "byte")
    budget = 4 * 64 * (len(corpus.vocabulary) + 64 + 1)
    sized = fit_budget(cell, corpus.vocabulary, RECIPE, budget, lambda m: count_parameters(m.rnn))
    epoch = TrainingWindows(corpus.train, RECIPE.batch, RECIPE.window).steps_per_epoch

    def plan(rate, epochs):
        return replace(sized, lr=rate, steps=math.ceil(epochs * effort * epoch))

    def trial(rate):
        learner = Learner(cell, corpus, plan(rate, TRIAL_EPOCHS), team)
        for _ in range(learner.settings.steps):
            learner.advance()
        loss = learner.evaluate(corpus.validation)
        print(f"{name}: rate {rate}, validation loss {loss:.4f}", flush=True)
        return math.inf if math.isnan(loss) else loss

    rate = min(RATES, key=trial)
    metrics = train(cell, corpus, plan(rate, EPOCHS), out / name, team=team, quiet=True)
    print(f"{name}: {metrics['status']} after {perf_counter() - began:.0f} s", flush=True)
    return metrics


def row(name, run):
    test, validation = (run[f"{split}_loss"] or math.nan for split in ("test", "validation"))
    return [
        f"T-{name[1:].upper()}" if name in TYPED else name.upper(),
        str(run["settings"]["width"]),
        f"{run['recurrent_parameters']:,}",
        str(run["settings"]["lr"]),
        f"{validation:.3f}",
        f"{test:.3f}",
        f"{PAPER[name]:.3f}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("--effort", type=float, default=1, help="multiplies every run's length")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="cells trained at once")
    parser.add_argument("--out", type=Path, help="keep the checkpoints and curves here")
    args = parser.parse_args()
    # Models this small use two cores better as two runs than as two threads.
    with (
        TemporaryDirectory() as scratch,
        ProcessPoolExecutor(min(args.jobs, len(PAPER)), get_context("spawn")) as pool,
    ):
        out = args.out or Path(scratch)
        work = partial(tune_and_train, text=args.text, effort=args.effort, out=out)
        runs = dict(zip(PAPER, pool.map(work, PAPER), strict=True))

    header = ["Cell", "Width", "Parameters", "Rate", "Validation", "Test", "Paper"]
    rows = [header, *(row(name, runs[name]) for name in PAPER)]
    print(f"\n{report.markdown(rows)}\n")
    print(f"Nats per byte after {EPOCHS * args.effort:g} epochs.")
    for typed in TYPED:
        losses = {name: runs[name]["test_loss"] or math.inf for name in (typed[1:], typed)}
        winner, loser = sorted(losses, key=losses.get)
        print(f"{winner} beats {loser} on test loss by {losses[loser] - losses[winner]:.3f}.")


if __name__ == "__main__":
    main()
