"""Text from a trained model, one `step` at a time."""

import math
import string
from collections.abc import Iterator
from contextlib import contextmanager
from heapq import nlargest
from operator import itemgetter

import torch
from torch import Tensor

from stqla.training.model import LanguageModel, State
from stqla.training.text import UNKNOWN

BEAM_WIDTH = 256  # unfinished words that are kept in the search for the likeliest
LONGEST_WORD = 40  # in characters or bytes


@torch.no_grad()
def generate(
    model: LanguageModel,
    prompt: str = "",
    length: int = 400,
    temperature: float = 1.0,
    seed: int | None = None,
) -> str:
    """The prompt and `length` more tokens. At temperature 0 each is the likeliest."""
    if length < 0 or not 0 <= temperature < math.inf:
        raise ValueError("the length and the temperature must be 0 or more")
    tokens = []
    with _seeded(model, seed):
        logits, state = _feed_prompt(model, prompt)
        for _ in range(length):
            scores = _log_probabilities(logits)[0]
            if temperature:
                weights = ((scores - scores.max()) / temperature).exp()
                tokens.append(int(torch.multinomial(weights, 1)))
            else:
                tokens.append(int(scores.argmax()))
            logits, state = model.step(torch.tensor(tokens[-1:], device=logits.device), state)
    text = model.vocabulary.decode(tokens)
    joins_words = model.vocabulary.unit == "word" and prompt[-1:].strip() and text[:1].strip()
    return prompt + (" " if joins_words else "") + text


@torch.no_grad()
def likeliest_words(
    model: LanguageModel, prompt: str, count: int, seed: int | None = None
) -> list[tuple[str, float]]:
    """The words most likely to follow the prompt's last one, with their probabilities.

    The seed matters only to a cell with noise.
    """
    if count < 1:
        raise ValueError(f"the number of words must be at least 1, not {count}")
    vocabulary = model.vocabulary
    with _seeded(model, seed):
        if vocabulary.unit != "word":
            return _spell_words(model, prompt + " " if prompt[-1:].strip() else prompt, count)
        chances = _log_probabilities(_feed_prompt(model, prompt)[0])[0].exp().tolist()
    words = zip(vocabulary.tokens, chances, strict=True)
    return nlargest(count, (w for w in words if w[0] not in (UNKNOWN, "\n")), key=itemgetter(1))


@contextmanager
def _seeded(model: LanguageModel, seed: int | None) -> Iterator[None]:
    """Seeds the choice of tokens and the cell's noise, and restores PyTorch's generators after."""
    if seed is not None and not -(2**63) <= seed < 2**64:
        raise ValueError(f"the seed must fit in 64 bits, and {seed} does not")
    device, seed = model.head.weight.device, torch.Generator().seed() if seed is None else seed
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu.index].manual_seed(seed)
        yield


def _spell_words(model: LanguageModel, prompt: str, count: int) -> list[tuple[str, float]]:
    """A beam search. A word's probability is that of its characters and then white space."""
    vocabulary = model.vocabulary
    space = torch.tensor([token in string.whitespace for token in vocabulary.tokens])
    logits, state = _feed_prompt(model, prompt)
    prefixes: list[list[int]] = [[]]
    scores = torch.zeros(1, dtype=torch.float64)
    words: list[tuple[str, float]] = []
    for _ in range(LONGEST_WORD + 1):
        longer = scores[:, None] + _log_probabilities(logits)
        endings = zip(prefixes, longer[:, space].exp().sum(1).tolist(), strict=True)
        words += [
            (vocabulary.decode(prefix), chance) for prefix, chance in endings if prefix and chance
        ]
        words = nlargest(count, words, key=itemgetter(1))
        longer[:, space] = -math.inf
        scores, choices = longer.flatten().topk(min(max(BEAM_WIDTH, count), longer.numel()))
        # A word is no likelier than its prefix, so no unfinished word can still make the list.
        if len(words) == count and scores[0].exp() <= words[-1][1]:
            break
        parents, tokens = choices // len(vocabulary), choices % len(vocabulary)
        prefixes = [
            [*prefixes[p], t] for p, t in zip(parents.tolist(), tokens.tolist(), strict=True)
        ]
        state = {key: value[parents] for key, value in state.items()}
        logits, state = model.step(tokens.to(logits.device), state)
    return words


def _feed_prompt(model: LanguageModel, prompt: str) -> tuple[Tensor, State]:
    """The logits and state after a prompt. An empty one stands for the start of a line."""
    tokens = model.vocabulary.encode(prompt) or [model.vocabulary.numbers.get("\n", 0)]
    logits, state = model(torch.tensor(tokens, device=model.head.weight.device)[:, None])
    return logits[-1], state


def _log_probabilities(logits: Tensor) -> Tensor:
    if not logits.isfinite().all():
        raise ValueError("the model's output is no longer finite: its state has overflowed")
    return logits.cpu().double().log_softmax(-1)
