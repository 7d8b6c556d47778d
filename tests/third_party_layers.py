"""What five public libraries stored and computed, and stand-ins for their live layers."""

import numpy as np
import torch
from torch import nn
from torch.nn.functional import linear, silu

import oracle
from support import DATA


def load_case(name):
    arrays = np.load(DATA / "peers" / f"{name}.npz")
    state = {k[6:]: torch.tensor(arrays[k]) for k in arrays if k.startswith("state.")}
    return state, {key: torch.tensor(arrays[key]) for key in ("x", "y", "grad_y", "grad_x")}


class Spline(nn.Module):
    def __init__(self, inputs=3, outputs=3, grid_size=4, degree=3, activation=nn.SiLU):
        super().__init__()
        self.degree, self.base_activation = degree, activation()
        self.base_weight = nn.Parameter(torch.randn(outputs, inputs))
        self.spline_weight = nn.Parameter(torch.randn(outputs, inputs, grid_size + degree))
        self.spline_scaler = nn.Parameter(torch.randn(outputs, inputs))
        self.register_buffer(
            "grid", (0.1 + torch.rand(inputs, grid_size + 2 * degree + 1)).cumsum(1) - 3
        )

    def forward(self, x):
        terms = torch.tensor(
            oracle.splines(oracle.array(self.grid).T, self.degree, oracle.array(x))
        )
        y = torch.einsum("nmi,oim,oi->no", terms.to(x), self.spline_weight, self.spline_scaler)
        return y + linear(self.base_activation(x), self.base_weight)

    def regularization_loss(self, regularize_activation=1.0, regularize_entropy=1.0):
        """As efficient-kan defines it: on `spline_weight` without `spline_scaler`."""
        sizes = self.spline_weight.abs().mean(2)
        entropy = torch.special.entr(sizes / sizes.sum()).sum()
        return regularize_activation * sizes.sum() + regularize_entropy * entropy


class Gaussians(nn.Module):
    def __init__(self, inputs=3, outputs=3, norm=True, base=True, activation=silu):
        super().__init__()
        self.layernorm = nn.LayerNorm(inputs, eps=0.1) if norm else None
        self.base_activation, self.rbf = activation, nn.Module()
        self.rbf.grid = nn.Parameter(torch.linspace(-2, 1, 5), requires_grad=False)
        self.rbf.denominator = 0.4
        self.spline_linear = nn.Linear(5 * inputs, outputs, bias=False)
        self.base_linear = nn.Linear(inputs, outputs) if base else None

    def forward(self, x, use_layernorm=True):
        z = (self.layernorm(x) if self.layernorm and use_layernorm else x)[..., None]
        y = self.spline_linear(
            torch.exp(-(((z - self.rbf.grid) / self.rbf.denominator) ** 2)).flatten(1)
        )
        return y + self.base_linear(self.base_activation(x)) if self.base_linear else y


class Harmonics(nn.Module):
    def __init__(self, inputs=3, outputs=3):
        super().__init__()
        self.fouriercoeffs = nn.Parameter(torch.randn(2, outputs, inputs, 3) / 5)

    def forward(self, x):
        angles = x[..., None] * torch.arange(1, 4).to(x)
        return torch.einsum(
            "tnik,toik->no", torch.stack([angles.cos(), angles.sin()]), self.fouriercoeffs
        )


class Sines(nn.Module):
    def __init__(self, inputs=3, outputs=3):
        super().__init__()
        self.amplitudes = nn.Parameter(torch.randn(outputs, inputs, 3) / 5)
        self.freq, self.bias = (
            nn.Parameter(torch.rand(1, 1, 1, 3)),
            nn.Parameter(torch.rand(1, outputs)),
        )
        self.register_buffer("phase", 20 * torch.rand(1, 1, inputs, 3))

    def forward(self, x):
        terms = torch.sin(x[:, None, :, None] * self.freq + self.phase)
        return (terms * self.amplitudes).sum((2, 3)) + self.bias


def save_manual_checkpoints():
    """Saves the checkpoints that docs/switching.md opens, and returns a model for it to convert."""
    for library, name, prefix in (
        ("efficient_kan", "efficient_kan_default", "layers.0."),
        ("fast_kan", "fast_kan_default", "layers.0."),
        ("sine_kan", "sine_kan", "layers.0."),
        ("fourier_kan", "fourier_kan", ""),
        ("pykan", "pykan_adapted_masked", "act_fun.0."),
    ):
        torch.save({prefix + key: t for key, t in load_case(name)[0].items()}, f"{library}.pt")
    return nn.Sequential(Spline(), Gaussians(), Harmonics(), Sines())
