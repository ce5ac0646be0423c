"""The benchmarks. `python -m benchmarks --help` says how to run them.

`table.py` lists every suite, with its cases, its peers and its targets. `runner.py` takes a suite
through its cases, and `contest.py` checks each peer and times all sides in turns. The other
implementations are in `peers/`, and the measurements that need code of their own are in `suites/`.
"""
