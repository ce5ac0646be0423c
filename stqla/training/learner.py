"""A model with its optimiser and its place in the text. It trains a step, or scores a split."""

import math
from typing import Any
from zlib import crc32

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from tqdm import tqdm

from stqla.capacity import require_memory
from stqla.ir.cell import Cell
from stqla.training.batches import TrainingWindows, held_out_windows
from stqla.training.model import LanguageModel, State, count_parameters, outline
from stqla.training.settings import Settings
from stqla.training.soap import Soap
from stqla.training.team import Team
from stqla.training.text import Corpus

WARM_UP = 0.05  # the part of a run in which the learning rate rises
# Evaluation and sampling begin from the initial state. A model that seldom trains from it comes to
# rely on units that take thousands of steps to settle, so the state is reset this often.
WINDOWS_PER_RESET = 100
ADAMW_BETA2, SOAP_BETA2 = 0.99, 0.95
# In float32: the weight, its gradient, the optimiser's average, and the best weight so far.
BYTES_PER_WEIGHT = 4 * 4
SECONDS_BEFORE_BAR = 2  # A shorter evaluation shows no progress bar.


class Learner:
    def __init__(self, cell: Cell, corpus: Corpus, settings: Settings, team: Team) -> None:
        if len(corpus.train) <= (needed := max(settings.window, settings.batch)):
            raise ValueError(
                f"the text is too short: the training split of {corpus.name} has "
                f"{len(corpus.train)} {corpus.vocabulary.unit}s, and --window {settings.window} "
                f"with --batch {settings.batch} needs more than {needed}"
            )
        self.rows = team.share_of(settings.batch)
        _check_memory(cell, corpus, settings, team)
        self.settings, self.team = settings, team
        self.windows = TrainingWindows(corpus.train, settings.batch, settings.window, settings.seed)
        torch.manual_seed(settings.seed)
        self.model = LanguageModel(cell, corpus.vocabulary, settings).to(team.device)
        self.parallel = team.wrap(self.model)
        self.parameters = list(self.model.parameters())
        self.optimizer = _optimizer(self.model, settings)
        self.step = 0
        self.state: State = {}

    def advance(self) -> float:
        """Train on the next window. Returns the loss on this process's rows."""
        if self.step % self.windows.steps_per_epoch % WINDOWS_PER_RESET == 0:
            self.state = {}
        self._seed_draws(self.step)
        loss = self.backpropagate(*self.windows.at(self.step, self.rows))
        if self.settings.clip:
            self._clip()
        rate = self.optimizer.defaults["lr"] * schedule(self.step, self.settings.steps)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.step += 1
        return loss.item()

    def backpropagate(self, inputs: Tensor, targets: Tensor) -> Tensor:
        logits, state = self.parallel(inputs.to(self.team.device), self.state)
        loss = cross_entropy(logits.flatten(0, 1), targets.to(self.team.device).flatten())
        loss.backward()
        self.state = {key: value.detach() for key, value in state.items()}
        return loss

    def _clip(self) -> None:
        """`clip_grad_norm_` is slower, as it scales even gradients that are within the limit."""
        gradients = [p.grad for p in self.parameters if p.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients).item()
        if norm > self.settings.clip:
            for gradient in gradients:
                gradient.mul_(self.settings.clip / norm)

    def _seed_draws(self, occasion: int | str) -> None:
        """Masks and noise follow from the seed and the step, so no generator need be saved."""
        seed = crc32(f"{self.settings.seed} {occasion} {self.team.rank}".encode())
        if self.team.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        else:
            torch.default_generator.manual_seed(seed)

    @torch.no_grad()
    def evaluate(self, tokens: np.ndarray) -> float:
        """Cross-entropy in nats per token, over every token but the first."""
        team, state, total = self.team, None, 0.0
        rows = slice(team.rank, None, team.size)
        windows = held_out_windows(tokens, self.settings.batch, self.settings.window, rows)
        hidden = None if team.leads else True  # With None, tqdm shows a bar only on a terminal.
        bar = tqdm(windows, "evaluating", leave=False, delay=SECONDS_BEFORE_BAR, disable=hidden)
        self.model.eval()
        self._seed_draws("evaluation")  # Scores that are compared have met the same noise.
        for inputs, targets in bar:
            logits, state = self.model(inputs.to(team.device), state)
            targets = targets.to(team.device).flatten()
            total += cross_entropy(logits.flatten(0, 1), targets, reduction="sum").item()
        self.model.train()
        return team.add_up(total)[0] / (len(tokens) - 1)

    def snapshot(self) -> dict[str, Any]:
        weights = self.model.state_dict()
        return {
            "step": self.step,
            "weights": {key: value.to("cpu", copy=True) for key, value in weights.items()},
            "optimizer": self.optimizer.state_dict()["state"],
            "state": self.team.join_rows(self.state),
        }

    def restore(self, snapshot: dict[str, Any]) -> None:
        self.step = snapshot["step"]
        self.model.load_state_dict(snapshot["weights"])
        optimizer = self.optimizer.state_dict() | {"state": snapshot["optimizer"]}
        self.optimizer.load_state_dict(optimizer)
        self.state = {
            key: value[self.rows].to(self.team.device) for key, value in snapshot["state"].items()
        }


def _check_memory(cell: Cell, corpus: Corpus, settings: Settings, team: Team) -> None:
    # A step is checked first, since even the outline of a million layers is slow to build.
    tokens = settings.batch // team.size * settings.window
    outputs = tokens * (settings.layers * settings.width + len(corpus.vocabulary))
    advice = "lower --width, --layers, --batch or --window"
    require_memory(outputs * torch.float32.itemsize, team.device, "one step", advice)
    count = count_parameters(outline(cell, corpus.vocabulary, settings))
    advice = "lower --width, --parameters, --layers or --size"
    require_memory(count * BYTES_PER_WEIGHT, team.device, f"training {count:,} parameters", advice)


def schedule(step: int, steps: int) -> float:
    """The learning rate as a part of its peak: a straight line up, then one down to 0."""
    rise = math.ceil(WARM_UP * steps)
    return min((step + 1) / rise, (steps - step) / (steps - rise + 1))


def _optimizer(model: LanguageModel, settings: Settings) -> torch.optim.Optimizer:
    lr, decay = (settings.resolved()[name] for name in ("lr", "weight_decay"))
    groups: list[dict[str, Any]] = [{"params": [], "weight_decay": each} for each in (decay, 0.0)]
    matrices, vectors = groups
    for name, parameter in model.named_parameters():
        (matrices if model.has_several_axes(name) else vectors)["params"].append(parameter)
    if settings.optimizer == "soap":
        vectors["rotate"] = False
        return Soap(groups, lr, betas=(settings.momentum, SOAP_BETA2))
    if settings.optimizer == "adamw":
        return torch.optim.AdamW(groups, lr, betas=(settings.momentum, ADAMW_BETA2), fused=True)
    return torch.optim.SGD(groups, lr, settings.momentum, foreach=True)
