"""Measurements that need more than `contest`. Each takes the options of the run and a case."""
