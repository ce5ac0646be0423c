"""Runs a peer in a process of its own, since a fault in one CUDA kernel spoils all later work in
the same process."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def isolated(command, cases, seconds):
    """What `command` answers for each case, or else a string that says why it did not.

    The command gets one more argument, to pass to `serve`. After a case has failed, a new process
    takes the cases that are left.
    """
    deadline, results = time.monotonic() + seconds, []
    while left := cases[len(results) :]:
        if time.monotonic() >= deadline:
            return results + ["was not reached in time"] * len(left)
        answers, why = _attempt(command, left, deadline - time.monotonic())
        if answers is None:
            return results + [f"did not start: {why}"] * len(left)
        results += answers + [f"failed: {why}"] * (len(answers) < len(left))
    return results


def serve(folder, answer):
    """The other side. It is to be called once the peer has been imported."""
    with Path(folder, "answers").open("w", buffering=1) as answers:
        for case in json.loads(Path(folder, "cases").read_text()):
            print(json.dumps(answer(case)), file=answers)


def _attempt(command, cases, seconds):
    """The answers, or None if it never came to `serve`, and how the process ended."""
    with tempfile.TemporaryDirectory() as folder:
        log, answers = Path(folder, "log"), Path(folder, "answers")
        Path(folder, "cases").write_text(json.dumps(cases))
        with log.open("w") as file:
            try:
                done = subprocess.run([*command, folder], stdout=file, stderr=file, timeout=seconds)
                why = f"exit status {done.returncode}"
            except subprocess.TimeoutExpired:
                why = "out of time"
        output = log.read_text(errors="replace")
        sys.stderr.write(output)
        why = ", ".join([why, *[line for line in output.splitlines() if "Error:" in line][-1:]])
        if not answers.exists():
            return None, why
        return [*map(json.loads, answers.read_text().splitlines())], why
