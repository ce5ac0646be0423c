"""From text files to arrays of token numbers, and back."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat
from pathlib import Path

import numpy as np

UNITS = ("char", "word", "byte")
UNKNOWN = "<unk>"
SPLITS = ("training", "validation", "test")
DEFAULT_SPLIT = (80, 10, 10)
DEFAULT_WORDS = 10_000
OPENING = 100  # UTF-16 can pass for UTF-8, but then has NULs among this many first characters.


@dataclass(frozen=True)
class Vocabulary:
    """Tokens in the order of their numbers. A byte is held as its Latin-1 character."""

    unit: str
    tokens: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.tokens)

    @cached_property
    def numbers(self) -> dict[str, int]:
        return {token: number for number, token in enumerate(self.tokens)}

    def encode(self, prompt: str) -> list[int]:
        """The numbers of a prompt's tokens. A word outside the vocabulary becomes `<unk>`."""
        if self.unit != "word":
            for character in prompt:
                if not set(_normalize(character, self.unit)) <= self.numbers.keys():
                    raise ValueError(f"the model's text never had the character {character!r}")
        return self.array(_normalize(prompt, self.unit)).tolist()

    def decode(self, numbers: Iterable[int]) -> str:
        tokens = (self.tokens[number] for number in numbers)
        if self.unit == "word":
            return re.sub(" ?\n ?", "\n", " ".join(tokens))
        text = "".join(tokens)
        return text.encode("latin-1").decode(errors="replace") if self.unit == "byte" else text

    def array(self, text: str) -> np.ndarray:
        """The tokens' numbers in the narrowest type. No list is built, which saves memory."""
        unknown = repeat(self.numbers.get(UNKNOWN))
        numbers = map(self.numbers.get, _tokens(text, self.unit), unknown)
        return np.fromiter(numbers, np.min_scalar_type(len(self) - 1))


@dataclass(frozen=True)
class Corpus:
    name: str
    vocabulary: Vocabulary
    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray

    @cached_property
    def digest(self) -> str:
        """Equal for two corpora only if they have the same tokens in the same splits."""
        splits = (self.train, self.validation, self.test)
        digest = hashlib.sha256(ascii((self.vocabulary.tokens, *map(len, splits))).encode())
        for split in splits:
            digest.update(split.data)
        return digest.hexdigest()


def read_corpus(
    paths: Sequence[Path | str] = (),
    unit: str = "char",
    split: Sequence[float] = DEFAULT_SPLIT,
    words: int = DEFAULT_WORDS,
) -> Corpus:
    """Read three files, or one to be cut in the proportions of `split`, or Python's help topics.

    A vocabulary of words keeps the `words` commonest of the training split, `<unk>` included.
    """
    if unit not in UNITS:
        raise ValueError(f"the unit must be one of {', '.join(UNITS)}, not {unit}")
    if len(paths) == 3:
        texts = [_read(Path(path), unit) for path in paths]
    elif len(paths) == 1:
        texts = _cut(_read(Path(paths[0]), unit), unit, split)
    elif not paths:
        texts = _cut(_normalize(_help_topics(), unit), unit, split)
    else:
        raise ValueError(f"give one text, or three (training, validation, test), not {len(paths)}")
    name = ", ".join(map(str, paths)) or "Python's help topics"
    tokens = _commonest_words(texts[0], words) if unit == "word" else sorted(set().union(*texts))
    vocabulary = Vocabulary(unit, tuple(tokens))
    arrays = [vocabulary.array(text) for text in texts]
    for role, array in zip(SPLITS, arrays, strict=True):
        if len(array) < 2:
            raise ValueError(
                f"the text is too short: the {role} split of {name} needs at least 2 {unit}s "
                f"and has {len(array)}"
            )
    return Corpus(name, vocabulary, *arrays)


def _read(path: Path, unit: str) -> str:
    advice = "convert it to UTF-8, or model its bytes with --unit byte"
    try:
        text = path.read_bytes().decode("latin-1" if unit == "byte" else "utf-8-sig")
    except UnicodeDecodeError as error:
        cause = f"{error.reason} at byte {error.start}"
        raise ValueError(f"{path} is not UTF-8 ({cause}): {advice}") from None
    if unit != "byte" and text[:OPENING].count("\0") > 1:
        raise ValueError(f"{path} is not UTF-8 text (it has NULs, as UTF-16 does): {advice}")
    if not text:
        raise ValueError(f"{path} is empty")
    return text if unit == "byte" else _normalize(text, unit)


def _help_topics() -> str:
    """The prose behind `help()`, which comes with every Python."""
    from pydoc_data.topics import topics

    blocks = (block for topic in topics.values() for block in topic.split("\n\n"))
    paragraphs = (" ".join(block.split()) for block in blocks if "+---" not in block)  # no tables
    # Topics quote one another, which would put training text into the test split.
    return "\n".join(dict.fromkeys(paragraphs))


def _cut(text: str, unit: str, shares: Sequence[float]) -> list[str]:
    if len(shares) != 3 or not all(0 < share < np.inf for share in shares):
        raise ValueError("--split needs three numbers, each more than 0")
    cuts = [int(len(text) * sum(shares[:count]) / sum(shares)) for count in (1, 2)]
    if unit == "word":
        gaps = (re.compile(r"\s").search(text, cut) for cut in cuts)
        cuts = [gap.start() if gap else len(text) for gap in gaps]
    return [text[: cuts[0]], text[cuts[0] : cuts[1]], text[cuts[1] :]]


def _normalize(text: str, unit: str) -> str:
    """The form that is split into tokens: a character for each byte, or lines that end in LF."""
    if unit == "word":
        return re.sub("\r(?!\n)", "\n", text)
    return text.encode().decode("latin-1") if unit == "byte" else text


def _tokens(text: str, unit: str) -> Iterable[str]:
    return (match[0] for match in re.finditer(r"\S+|\n", text)) if unit == "word" else text


def _commonest_words(text: str, limit: int) -> list[str]:
    if limit < 2:
        raise ValueError(f"--words must be at least 2, not {limit}")
    counts = Counter(_tokens(text, "word"))
    del counts[UNKNOWN]
    return [UNKNOWN, *(word for word, _ in counts.most_common(limit - 1))]
