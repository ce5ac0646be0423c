"""What several loops need."""

import torch
from torch.nn.functional import layer_norm


def zeros(xs, *shape):
    return xs.new_zeros(xs.shape[1], *shape)


def previous(xs):
    return torch.cat([torch.zeros_like(xs[:1]), xs[:-1]])


def norm(v, eps=1e-5):
    return layer_norm(v, v.shape[-1:], eps=eps)
