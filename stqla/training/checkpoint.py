"""A run's checkpoint: tensors, numbers and text, which load without running code.

    format      1
    cell        {name, text}; the text holds every file that the cell uses
    block       the text of the residual block, if the settings ask for one
    vocabulary  {unit, tokens}
    settings    the fields of `Settings`
    corpus      a digest of the tokens that were trained on
    weights     the model's `state_dict` with the lowest validation loss so far
    progress    what resuming needs; see `Trainer.validate`

Every later release must read every earlier format. A new setting needs a default that means
what older runs did; any other change needs a new number and a conversion in `read_checkpoint`.
"""

import io
from pathlib import Path
from typing import Any

import torch

from stqla import catalog
from stqla.ir.cell import Cell
from stqla.storage import write_atomically
from stqla.training.model import LanguageModel
from stqla.training.residual import current_block
from stqla.training.settings import Settings
from stqla.training.text import Corpus, Vocabulary

FORMAT = 1
CHECKPOINT = "checkpoint.pt"
KEYS = {"cell", "settings", "corpus"}  # by which a checkpoint is told from that of another program
NOT_OURS = "{} is damaged, or is not a checkpoint of stqla"


def describe_run(cell: Cell, corpus: Corpus, settings: Settings) -> dict[str, Any]:
    """The part of a checkpoint that stays the same throughout a run."""
    return {
        "format": FORMAT,
        "cell": {"name": cell.name, "text": cell.text},
        "vocabulary": {"unit": corpus.vocabulary.unit, "tokens": list(corpus.vocabulary.tokens)},
        "settings": settings.resolved(),
        "corpus": corpus.digest,
    } | ({"block": current_block()} if settings.residual else {})


def write_checkpoint(folder: Path, checkpoint: dict[str, Any]) -> None:
    buffer = io.BytesIO()
    torch.save(checkpoint, buffer)
    write_atomically(folder / CHECKPOINT, buffer.getvalue())


def read_checkpoint(folder: Path) -> dict[str, Any]:
    path = folder if folder.is_file() else folder / CHECKPOINT
    if not path.exists():
        inner = ", ".join(str(found.parent) for found in sorted(folder.glob(f"*/{CHECKPOINT}")))
        raise ValueError(f"{folder} has no {CHECKPOINT}" + (f"; try {inner}" if inner else ""))
    archive = io.BytesIO(path.read_bytes())  # On Windows a live run must wait while it is open.
    try:
        checkpoint = torch.load(archive, map_location="cpu", weights_only=True)
        version = int(checkpoint["format"])
    except Exception as error:  # A damaged archive can raise almost anything.
        raise ValueError(NOT_OURS.format(path)) from error
    if version > FORMAT:
        raise ValueError(f"{path} has format {version}, from a later release: upgrade stqla")
    if not KEYS.issubset(checkpoint):
        raise ValueError(NOT_OURS.format(path))
    return checkpoint


def load_model(folder: Path | str) -> LanguageModel:
    """The best model of a run, on the CPU and in `eval()` mode."""
    checkpoint = read_checkpoint(Path(folder))
    cell, vocabulary = checkpoint["cell"], checkpoint["vocabulary"]
    model = LanguageModel(
        catalog.read(cell["text"], cell["name"]),
        Vocabulary(vocabulary["unit"], tuple(vocabulary["tokens"])),
        Settings(**checkpoint["settings"]),
        checkpoint.get("block"),
    )
    model.load_state_dict(checkpoint["weights"])
    return model.eval()
