"""Everything, besides the cell and the text, that decides the outcome of a run."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

# Each optimiser's default peak learning rate and weight decay.
OPTIMIZERS = {"adamw": (0.005, 0.05), "sgd": (0.5, 0.0), "soap": (0.005, 0.05)}
# By default a run validates this many times, within these bounds on the steps in between.
VALIDATIONS = 20
SHORTEST_INTERVAL, LONGEST_INTERVAL = 25, 1000


@dataclass(frozen=True)
class Settings:
    """Each field is the option of `stqla train` with the same name."""

    width: int = 128
    layers: int = 2
    one_hot: bool = False
    sizes: dict[str, int] = field(default_factory=dict)
    consts: dict[str, float] = field(default_factory=dict)
    dropout: float = 0.0
    steps: int = 1000
    batch: int = 32
    window: int = 64
    optimizer: str = "adamw"
    lr: float | None = None
    momentum: float = 0.9
    weight_decay: float | None = None
    clip: float = 1.0
    validate_every: int | None = None
    seed: int = 0
    residual: bool = False

    def __post_init__(self) -> None:
        for name in ("width", "layers", "steps", "batch", "window", "lr", "validate_every"):
            self._require(name, "more than 0", math.ulp(0), math.inf)
        for name in ("weight_decay", "clip"):
            self._require(name, "0 or more", 0, math.inf)
        for name in ("dropout", "momentum"):
            self._require(name, "at least 0 and less than 1", 0, 1)
        self._require("seed", "at least 0 and less than 2**32", 0, 2**32)
        if self.optimizer not in OPTIMIZERS:
            raise ValueError(f"--optimizer must be one of {', '.join(OPTIMIZERS)}")
        if self.residual and self.one_hot:
            raise ValueError("--residual adds to an embedding, so it cannot go with --one-hot")

    def _require(self, name: str, wanted: str, low: float, high: float) -> None:
        value = getattr(self, name)
        if value is not None and not low <= value < high:
            raise ValueError(f"--{name.replace('_', '-')} must be {wanted}, not {value}")

    @property
    def interval(self) -> int:
        """Steps from one validation and checkpoint to the next."""
        default = min(max(self.steps // VALIDATIONS, SHORTEST_INTERVAL), LONGEST_INTERVAL)
        return self.validate_every or default

    def resolved(self) -> dict[str, Any]:
        """Every field with no None left, so that a run's record outlives a change of defaults."""
        lr, weight_decay = OPTIMIZERS[self.optimizer]
        defaults = {"lr": lr, "weight_decay": weight_decay, "validate_every": self.interval}
        return {name: defaults[name] if v is None else v for name, v in asdict(self).items()}
