"""Small runs, and ways to compare them."""

import json

import torch

from stqla.training.learner import Learner

SMALL = ["--width", "8", "--batch", "4", "--window", "16", "--device", "cpu", "--quiet"]


def metrics(folder):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads((folder / "metrics.json").read_text(), parse_constant=refuse)


def saved(folder):
    return torch.load(folder / "checkpoint.pt", weights_only=True)


def after_step(patch, step, action):
    advance = Learner.advance

    def advance_and_act(learner):
        loss = advance(learner)
        if learner.step == step:
            action(learner)
        return loss

    patch.setattr(Learner, "advance", advance_and_act)


def assert_same_run(one, other, tolerance=0.0):
    def outcome(folder):
        scores, checkpoint = metrics(folder), saved(folder)
        losses = [[p["train_loss"], p["validation_loss"]] for p in scores["history"]]
        return scores["test_loss"], losses, checkpoint["weights"], checkpoint["progress"]["learner"]

    torch.testing.assert_close(outcome(one), outcome(other), rtol=tolerance, atol=tolerance)
