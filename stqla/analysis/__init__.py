"""What can be proved about a cell: its bases, loops, depth, closed forms and gradient bounds."""

from stqla.analysis.verify import InvalidProof, verify

__all__ = ["InvalidProof", "verify"]
