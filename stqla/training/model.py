"""The language model: an embedding, a stack of the cell, and a linear layer to the logits."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor, nn

from stqla.ir.cell import Cell
from stqla.nn import Recurrent
from stqla.training import residual
from stqla.training.settings import Settings
from stqla.training.text import Vocabulary

State = dict[str, Tensor]

MAX_WIDTH = 2**15  # the widest model that a budget of parameters can choose
NORM_EPS = 1e-5  # as in the language's `rmsnorm`
WIDTHS_TRIED = 256  # A cell that refuses this many widths in a row is taken to accept none.


class LanguageModel(nn.Module):
    """Maps tokens (time, batch) and a state to logits (time, batch, vocabulary) and a state.

    With `settings.residual`, `block` is the text of the block round the cell, if not the catalog's.
    """

    def __init__(
        self, cell: Cell, vocabulary: Vocabulary, settings: Settings, block: str | None = None
    ) -> None:
        super().__init__()
        _require_one_vector_input(cell)
        self.cell, self.vocabulary = cell, vocabulary
        size = len(vocabulary)
        self.embedding = None if settings.one_hot else nn.Embedding(size, settings.width)
        self.dropout = nn.Dropout(settings.dropout)
        sizes, consts = settings.sizes, settings.consts
        if settings.residual:
            sizes = residual.renamed(sizes, cell.sizes)
            consts = residual.renamed(consts, cell.consts)
            cell = residual.wrap(cell, block or residual.current_block())
        self.rnn = Recurrent(
            cell,
            size if settings.one_hot else settings.width,
            settings.width,
            num_layers=settings.layers,
            dropout=settings.dropout if settings.layers > 1 else 0.0,
            sizes=sizes,
            consts=consts,
        )
        # The blocks normalise only their branches, so the sum grows with each of them.
        self.norm = nn.RMSNorm(settings.width, NORM_EPS) if settings.residual else nn.Identity()
        self.head = nn.Linear(self.rnn.output_size, size)

    def forward(self, tokens: Tensor, state: State | None = None) -> tuple[Tensor, State]:
        y, state = self.rnn(self._embed(tokens), state)
        return self._logits(y), state

    def step(self, tokens: Tensor, state: State | None = None) -> tuple[Tensor, State]:
        """One step: tokens are (batch,)."""
        y, state = self.rnn.step(self._embed(tokens), state)
        return self._logits(y), state

    def has_several_axes(self, name: str) -> bool:
        """Says so of a parameter. The two parts of a complex number are not an axis."""
        owner, *_, own_name = name.split(".", 2)  # as in `rnn.l0.W`
        param = self.rnn.cell.params.get(own_name) if owner == "rnn" else None
        return len(param.dimensions) > 1 if param else self.get_parameter(name).ndim > 1

    def _embed(self, tokens: Tensor) -> Tensor:
        if self.embedding is not None:
            return self.dropout(self.embedding(tokens))
        size = len(self.vocabulary)
        # Cells initialise their matrices for inputs whose mean square is 1.
        zeros = self.head.weight.new_zeros(*tokens.shape, size)
        return zeros.scatter_(-1, tokens[..., None], size**0.5)

    def _logits(self, y: Tensor | tuple[Tensor, ...]) -> Tensor:
        return self.head(self.dropout(self.norm(y[0] if isinstance(y, tuple) else y)))


def _require_one_vector_input(cell: Cell) -> None:
    first, *others = cell.inputs
    refusal = f"{cell.name} cannot be a language model"
    if others:
        raise ValueError(f"{refusal}: nothing in a text can feed its input {others[0]!r}")
    if not cell.inputs[first]:
        raise ValueError(f"{refusal}: its input {first!r} is a scalar, and a token is a vector")


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def outline(cell: Cell, vocabulary: Vocabulary, settings: Settings) -> LanguageModel:
    """The model with shapes but no memory."""
    with torch.device("meta"):
        return LanguageModel(cell, vocabulary, settings)


def fit_budget(
    cell: Cell,
    vocabulary: Vocabulary,
    settings: Settings,
    budget: int,
    count: Callable[[LanguageModel], int] = count_parameters,
) -> Settings:
    """The settings with the width at which `count` of the model comes nearest to `budget`."""

    @cache
    def next_accepted(start: int) -> tuple[int, int]:
        """The least valid width from `start`, and its count. Heads must divide the width."""
        faults = []
        for width in range(start, start + WIDTHS_TRIED):
            try:
                return width, count(outline(cell, vocabulary, replace(settings, width=width)))
            except ValueError as fault:
                faults.append(fault)
        raise faults[0]

    if budget < (least := next_accepted(1)[1]):
        raise ValueError(
            f"the smallest model on {cell.name} has {least:,} parameters, not {budget:,}"
        )
    # `edge` is the first start that reaches the budget, so the one before it falls short.
    edge = bisect_left(range(MAX_WIDTH), budget, lo=1, key=lambda start: next_accepted(start)[1])
    if budget > (most := next_accepted(edge)[1]):
        raise ValueError(
            f"the widest model on {cell.name} has {most:,} parameters, not {budget:,}: "
            "lower --width or --parameters"
        )
    neighbours = next_accepted(max(edge - 1, 1)), next_accepted(edge)
    width, _ = min(neighbours, key=lambda pair: abs(pair[1] - budget))
    return replace(settings, width=width)
