"""Solves u'' = -π² sin(πx) with u(-1) = u(1) = 0. The solution is sin(πx)."""

import torch

import kan_kernels as kk

torch.manual_seed(0)
model = torch.nn.Sequential(kk.KANLinear(1, 4, "rbf"), kk.KANLinear(4, 1, "rbf"))
x = torch.linspace(-1, 1, 64, requires_grad=True)[:, None]
boundary = torch.tensor([[-1.0], [1.0]])
optimizer = torch.optim.LBFGS(model.parameters(), max_iter=300, line_search_fn="strong_wolfe")


def compute_loss() -> torch.Tensor:
    optimizer.zero_grad()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    (curvature,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
    residual = curvature + torch.pi**2 * torch.sin(torch.pi * x)
    loss = residual.square().mean() + 10 * model(boundary).square().mean()
    loss.backward()
    return loss


optimizer.step(compute_loss)
error = (model(x) - torch.sin(torch.pi * x)).abs().max()
print(f"maximum error {error:.1e}")
assert error < 1e-2
