"""Fits exp(sin(πx) + y²) with a 2 → 5 → 1 spline KAN on successively finer grids, and plots it."""

import torch

import kan_kernels as kk

torch.manual_seed(0)
torch.set_default_dtype(torch.float64)  # L-BFGS stalls early in float32
train, test = 2 * torch.rand(2, 3000, 2) - 1
layers = [kk.KANLinear(2, 5), kk.KANLinear(5, 1)]
model = torch.nn.Sequential(*layers)


def compute_mse(x: torch.Tensor) -> torch.Tensor:
    target = torch.exp(torch.sin(torch.pi * x[:, :1]) + x[:, 1:] ** 2)
    return (model(x) - target).square().mean()


def fit_model(steps: int) -> None:
    # A new optimizer each time, since refining changes the weights' shape.
    optimizer = torch.optim.LBFGS(
        model.parameters(), max_iter=steps, tolerance_change=0, line_search_fn="strong_wolfe"
    )

    def compute_loss() -> torch.Tensor:
        optimizer.zero_grad()
        loss = compute_mse(train).log()  # L-BFGS's thresholds are absolute
        loss.backward()
        return loss

    optimizer.step(compute_loss)


for _ in range(3):
    kk.update_grids(model, train)  # the hidden values move as the first layer learns
    fit_model(40)
for grid_size in (5, 10, 20):
    for layer in layers:
        layer.refine(grid_size)
    fit_model(300)
    rmse = compute_mse(test).sqrt()
    print(f"grid {grid_size:2}: test RMSE {rmse:.1e}")

kk.plot(model, test).savefig("refine_grid.png")
assert rmse < 1e-3
