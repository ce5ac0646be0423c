"""One run from start to finish: steps, validation, checkpoints, and the final scores."""

import math
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean
from time import perf_counter
from typing import Any

from torch import Tensor
from tqdm import tqdm

from stqla.ir.cell import Cell
from stqla.training import checkpoint, report
from stqla.training.folders import occupy, starting_point
from stqla.training.learner import Learner
from stqla.training.model import count_parameters
from stqla.training.settings import Settings
from stqla.training.team import Team, choose_device
from stqla.training.text import Corpus

DIVERGENCE_FACTOR = 10  # A run has diverged if its loss is this many times the untrained model's.
VALIDATION_SHARE = 0.1  # tokens validated for each token trained on, which keeps validation cheap
FEWEST_VALIDATION_TOKENS = 8192
# Seconds between redraws of the progress bar. A log file keeps every one.
TERMINAL_REDRAW, LOG_REDRAW = 0.1, 10


def train(
    cell: Cell,
    corpus: Corpus,
    settings: Settings,
    folder: Path | str,
    *,
    resume: bool = False,
    team: Team | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Train into `folder`, and return what its `metrics.json` holds.

    Ctrl-C and SIGTERM write a checkpoint and then raise `KeyboardInterrupt`.
    """
    folder, team = Path(folder), team or Team(choose_device(None))
    trainer = Trainer(Learner(cell, corpus, settings, team), corpus, folder)
    with ExitStack() as stack:
        team.on_leader(stack.enter_context, occupy(folder))
        if saved := team.on_leader(starting_point, folder, trainer.description, resume):
            trainer.restore(saved)
        metrics = trainer.score(finished=trainer.fit(quiet or not team.leads))
        team.on_leader(report.save, folder, metrics)
    return metrics


@dataclass
class Measurements:
    """What a run has measured so far."""

    history: list[dict[str, Any]] = field(default_factory=list)  # an entry for each validation
    losses: list[float] = field(default_factory=list)  # of each step since the last validation
    seconds: float = 0.0  # spent in training steps


class Trainer:
    """Drives a learner through a run, and keeps what is measured on the way."""

    def __init__(self, learner: Learner, corpus: Corpus, folder: Path) -> None:
        self.learner, self.corpus, self.folder = learner, corpus, folder
        self.settings, self.team = learner.settings, learner.team
        self.description = checkpoint.describe_run(learner.model.cell, corpus, self.settings)
        self.record = Measurements()
        self.best_weights: dict[str, Tensor] = {}
        self.tokens_per_step = self.settings.batch * self.settings.window
        share = int(VALIDATION_SHARE * self.settings.interval * self.tokens_per_step)
        self.validation_sample = corpus.validation[: max(share, FEWEST_VALIDATION_TOKENS)]

    def fit(self, quiet: bool) -> bool:
        """Take the steps that remain. False means that the run diverged."""
        learner, record, steps = self.learner, self.record, self.settings.steps
        bar = tqdm(
            desc=learner.model.cell.name,
            initial=learner.step,
            total=steps,
            unit="step",
            mininterval=TERMINAL_REDRAW if sys.stderr.isatty() else LOG_REDRAW,
            disable=quiet,
        )
        with bar, _deferred_signals() as signals:
            if not record.history and not self.validate(on_schedule=True):
                return False
            while learner.step < steps:
                began = perf_counter()
                # Summing the signals stops every process at the same step.
                loss, stop = self.team.add_up(learner.advance() / self.team.size, len(signals))
                record.seconds += perf_counter() - began
                record.losses.append(loss)
                speed = learner.step * self.tokens_per_step / record.seconds
                bar.set_postfix_str(f"loss {loss:.3f}, {speed:,.0f} tokens/s", refresh=False)
                bar.update()
                if not self.is_stable(loss):
                    return False
                due = learner.step % self.settings.interval == 0 or learner.step == steps
                if (due or stop) and not self.validate(on_schedule=due):
                    return False
                if stop:
                    raise KeyboardInterrupt
        return True

    def is_stable(self, loss: float) -> bool:
        history = self.record.history
        untrained = history[0]["validation_loss"] if history else math.inf
        return loss < DIVERGENCE_FACTOR * max(untrained, 1)  # This is false for NaN too.

    def validate(self, on_schedule: bool) -> bool:
        """Write a checkpoint, unless the validation loss shows that the run has diverged.

        Only a scheduled validation is recorded, so a stopped run ends as an unbroken one does.
        """
        learner, record = self.learner, self.record
        loss = learner.evaluate(self.validation_sample)
        if not (self.is_stable(loss) and all(p.isfinite().all() for p in learner.parameters)):
            return False
        snapshot = learner.snapshot()
        improved = all(loss < point["validation_loss"] for point in record.history)
        weights = snapshot["weights"] if improved else self.best_weights
        if on_schedule:
            self.best_weights = weights
            record.history.append(
                {
                    "step": learner.step,
                    "seconds": record.seconds,
                    "train_loss": fmean(record.losses) if record.losses else None,
                    "validation_loss": loss,
                }
            )
            record.losses.clear()
        progress = {"learner": snapshot, "record": asdict(record), "best": self.best_weights}
        contents = self.description | {"weights": weights, "progress": progress}
        self.team.on_leader(checkpoint.write_checkpoint, self.folder, contents)
        return True

    def restore(self, saved: dict[str, Any]) -> None:
        progress = saved["progress"]
        self.learner.restore(progress["learner"])
        self.record = Measurements(**progress["record"])
        self.best_weights = progress["best"]

    def score(self, finished: bool) -> dict[str, Any]:
        """The run's metrics. Its best weights are scored on the whole of each held-out split."""
        learner, model, record = self.learner, self.learner.model, self.record
        validation = test = None
        if finished:
            model.load_state_dict(self.best_weights)
            validation, test = map(learner.evaluate, (self.corpus.validation, self.corpus.test))
        best = min(record.history, key=lambda point: point["validation_loss"], default=None)
        tokens = learner.step * self.tokens_per_step
        return {
            "cell": model.cell.name,
            "status": "finished" if finished else "diverged",
            **report.scores("test", test),
            **report.scores("validation", validation),
            "parameters": count_parameters(model),
            "recurrent_parameters": count_parameters(model.rnn),
            "steps": learner.step,
            "best_step": best["step"] if best else None,
            "seconds": record.seconds,
            "tokens_per_second": tokens / record.seconds if tokens else 0,
            "text": self.corpus.name,
            "unit": self.corpus.vocabulary.unit,
            "vocabulary": len(self.corpus.vocabulary),
            "device": str(self.team.device),
            "processes": self.team.size,
            "settings": self.settings.resolved(),
            "history": record.history,
        }


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Note Ctrl-C and SIGTERM in a list, so that the current step can finish.

    A second Ctrl-C acts at once. Only the main thread can catch signals.
    """
    received: list[int] = []

    def note(number: int, _frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    main = threading.current_thread() is threading.main_thread()
    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM) if main else ():
            stack.callback(signal.signal, number, signal.signal(number, note))
        yield received
