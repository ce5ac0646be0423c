"""A run's folder and its checkpoint: tensors, numbers and text, which load without running code.

    format      1
    cell        {name, text}
    vocabulary  {unit, tokens}
    settings    the fields of `Settings`
    corpus      a digest of the tokens that were trained on
    weights     the model's `state_dict` with the lowest validation loss so far
    progress    what resuming needs; see `Trainer.validate`

Every later release must read every earlier format. A new setting needs a default that means
what older runs did; any other change needs a new number and a conversion in `read_checkpoint`.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from stqla import catalog
from stqla.ir.cell import Cell
from stqla.storage import write_atomically
from stqla.training.model import LanguageModel
from stqla.training.settings import Settings
from stqla.training.text import Corpus, Vocabulary

FORMAT = 1
CHECKPOINT, METRICS, CURVE = "checkpoint.pt", "metrics.json", "curve.png"


def describe_run(cell: Cell, corpus: Corpus, settings: Settings) -> dict[str, Any]:
    """The part of a checkpoint that stays the same throughout a run."""
    return {
        "format": FORMAT,
        "cell": {"name": cell.name, "text": cell.text},
        "vocabulary": {"unit": corpus.vocabulary.unit, "tokens": list(corpus.vocabulary.tokens)},
        "settings": settings.resolved(),
        "corpus": corpus.digest,
    }


def write_checkpoint(folder: Path, checkpoint: dict[str, Any]) -> None:
    buffer = io.BytesIO()
    torch.save(checkpoint, buffer)
    write_atomically(folder / CHECKPOINT, buffer.getvalue())


def read_checkpoint(folder: Path) -> dict[str, Any]:
    path = folder if folder.is_file() else folder / CHECKPOINT
    if not path.exists():
        inner = ", ".join(str(found.parent) for found in sorted(folder.glob(f"*/{CHECKPOINT}")))
        raise ValueError(f"{folder} has no {CHECKPOINT}" + (f"; try {inner}" if inner else ""))
    with path.open("rb") as file:
        try:
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)
            version = checkpoint["format"]
        except Exception as error:  # a damaged archive fails in a dozen ways
            raise ValueError(f"{path} is damaged, or is not a checkpoint of stqla") from error
    if version != FORMAT:
        raise ValueError(f"{path} has format {version}, from a later release: upgrade stqla")
    return checkpoint


def load_model(folder: Path | str) -> LanguageModel:
    """The best model of a run, on the CPU and in `eval()` mode."""
    checkpoint = read_checkpoint(Path(folder))
    cell, vocabulary = checkpoint["cell"], checkpoint["vocabulary"]
    model = LanguageModel(
        catalog.read(cell["text"], cell["name"]),
        Vocabulary(vocabulary["unit"], tuple(vocabulary["tokens"])),
        Settings(**checkpoint["settings"]),
    )
    model.load_state_dict(checkpoint["weights"])
    return model.eval()


def checkpoint_to_resume(folder: Path, run: dict[str, Any]) -> dict[str, Any] | None:
    """The folder's checkpoint, if it has one. It must come from the very run described."""
    if not (folder / CHECKPOINT).exists():
        refuse_earlier_run(folder)
        return None
    checkpoint = read_checkpoint(folder)
    differences = [
        f"another {word}"
        for key, word in (("cell", "cell"), ("corpus", "text, unit or split"))
        if checkpoint[key] != run[key]
    ]
    for name, value in Settings(**checkpoint["settings"]).resolved().items():
        if value != run["settings"][name]:
            differences.append(f"{name} {value}, not {run['settings'][name]}")
    if differences:
        raise ValueError(f"cannot resume {folder}: it was started with {'; '.join(differences)}")
    return checkpoint


def refuse_earlier_run(folder: Path) -> None:
    if any((folder / name).exists() for name in (CHECKPOINT, METRICS, CURVE)):
        raise ValueError(
            f"{folder} holds an earlier run: choose another --out, or go on with it by --resume"
        )


@contextmanager
def occupy(folder: Path) -> Iterator[None]:
    """Make the folder and keep other runs out of it. The lock ends with the process."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(folder / ".lock", blocking=False):
            yield
    except Timeout:
        raise ValueError(f"another run is writing to {folder}") from None
