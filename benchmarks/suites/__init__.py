"""Measurements that need more than `contest`. Each takes the options of the run and a case."""

from types import SimpleNamespace

from ..peers import filters as filter_peers
from ..peers import language as language_peers
from ..peers import science as science_peers
from ..trials import make_realistic

_PORTED = [*science_peers.LIQUID, *science_peers.HYDROLOGY, *filter_peers.FORWARD]
fields = SimpleNamespace(SHAPES=_PORTED, make_realistic=make_realistic)
__all__ = ["fields", "filter_peers", "language_peers", "science_peers"]
