"""The integers that describe a call of a stream's code: those of any call, and two more."""

from stqla.codegen.frame import Field
from stqla.schedule.signature import BYTES, Signature
from stqla.targets.cpu.share import field_order

WORD = BYTES["f32"]  # the bytes in an element of any array, and in a lane of any matrix
MATRICES_AT = Field("matrices")  # the address of the packed matrices
CLOCK = Field("clock")  # the steps that the stream has taken before the call


def stream_slots(signature: Signature) -> dict[Field, int]:
    """The position of each field."""
    return {field: i for i, field in enumerate([*field_order(signature), MATRICES_AT, CLOCK])}
