"""Fits sin(3x) with a single KAN layer."""

import torch

import kan_kernels as kk

torch.manual_seed(0)
x = torch.linspace(-1, 1, 200)[:, None]
layer = kk.KANLinear(1, 1)
optimizer = torch.optim.Adam(layer.parameters(), lr=0.02)
for _ in range(500):
    optimizer.zero_grad()
    loss = (layer(x) - torch.sin(3 * x)).square().mean()
    loss.backward()
    optimizer.step()

print(f"RMSE {loss.sqrt():.1e}")
assert loss.sqrt() < 0.02
