"""Tables and models for the tests of kan_kernels.models."""

import math

import torch

import kan_kernels as kk
from support import DEVICE


def make_table(row_count, column_count, device=DEVICE):
    """Like the models, it is drawn on the CPU, so that every device gets the same values."""
    return (torch.rand(row_count, column_count) * 2 - 1).to(device)


def compute_example(x):
    return torch.exp(torch.sin(math.pi * x[:, 0]) + x[:, 1] ** 2)


def fit_model(widths, x, y, basis="bspline", **options):
    model = kk.KAN(widths, basis).to(DEVICE)
    model.fit(x, y, progress=False, **options)
    return model


def compute_rmse(model, x, y):
    return float((model.predict(x)[:, 0] - y).square().mean().sqrt())


def make_random_model(widths, basis="bspline", device=DEVICE):
    """A float64 model with scales and bounds that are not the defaults."""
    model = kk.KAN(widths, basis, dtype=torch.float64)
    with torch.no_grad():
        for block in model.blocks:
            block.layer.weight.mul_(5)
            block.node_scale.uniform_(0.5, 2)
            block.node_shift.normal_(0, 0.2)
            block.input_low.fill_(-0.8)
            block.input_high.fill_(0.7)
        model.input_shift.normal_(0, 0.2)
    return model.to(device)
