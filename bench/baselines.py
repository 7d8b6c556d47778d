"""The baseline implementations. Each is built from a KAN layer and copies its parameters."""

import copy
import math
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, silu

import kan_kernels as kk
from kan_kernels.bases.activations import ACTIVATIONS
from kan_kernels.bases.rbf import MIN_WIDTH


class Reference(nn.Module):
    """The fastest plain PyTorch: a closed-form expansion, one matmul and ordinary autograd.

    As in the KAN layers, the terms are evaluated in float32 and rounded only for the matmul.
    """

    def __init__(self, layer: kk.KANLayer) -> None:
        super().__init__()
        if not layer.mask.all():
            raise ValueError("expected a layer without pruned edges: Reference applies no mask")
        layer = copy.deepcopy(layer)
        self.weight, self.amplitude = layer.weight, layer.amplitude
        self.base_weight, self.bias, self.basis = layer.base_weight, layer.bias, layer.basis
        self.base_activation = layer.base_activation
        self.has_closed_form = _has_closed_form(layer)

    def forward(self, x: Tensor) -> Tensor:
        assert self.base_weight is not None and self.base_activation is not None
        promoted = x.to(torch.promote_types(x.dtype, torch.float32))
        terms = self.expand_terms(promoted[..., None, :])
        base = ACTIVATIONS[self.base_activation].forward(promoted)
        if self.amplitude is not None:
            features = (terms * self.amplitude).sum(-2) + base * self.base_weight
            return linear(features.to(x.dtype), self.weight, self.bias)
        features = torch.cat([terms.flatten(-2).to(x.dtype), base.to(x.dtype)], -1)
        return linear(features, torch.cat([self.weight.flatten(1), self.base_weight], 1), self.bias)

    def expand_terms(self, x: Tensor) -> Tensor:
        """(..., 1, in) -> (..., terms, in)"""
        basis, tensors = self.basis.description, [t.to(x.dtype) for t in self.basis.tensors()]
        if isinstance(basis, kk.Sine):
            return torch.addcmul(tensors[1], x, tensors[0]).sin()
        if isinstance(basis, kk.Fourier):
            angles = x * tensors[0]
            return torch.cat([angles.cos(), angles.sin()], -2)
        if isinstance(basis, kk.RBF):
            offset, width, grid = tensors
            z = (x - (grid + offset)) * width.abs().clamp(min=MIN_WIDTH).reciprocal()
            return torch.exp(-z.square())
        if isinstance(basis, kk.BSpline):
            expand = _expand_uniform_spline if self.has_closed_form else _expand_spline
            return expand(x, tensors[0], basis.degree)
        if isinstance(basis, kk.Chebyshev):
            return torch.cos(tensors[0] * (math.pi / 2 - 2 * (x / 2).tanh().atan()))
        terms = basis.formula(x.reshape(-1, x.shape[-1]).T, *(t[..., None] for t in tensors))
        return terms.permute(2, 0, 1).reshape(*x.shape[:-2], basis.terms, x.shape[-1])


def _has_closed_form(layer: kk.KANLayer) -> bool:
    """Whether the basis is a spline up to degree 3 whose knots are uniform within rounding."""
    basis = layer.basis.description
    if not isinstance(basis, kk.BSpline) or basis.degree > 3:
        return False
    knots = layer.basis.tensors()[0]
    spacing = knots.diff(dim=0)
    tolerance = 4 * torch.finfo(knots.dtype).eps * knots.abs().amax(0)
    return bool((spacing.amax(0) - spacing.amin(0) <= tolerance).all())


def _expand_uniform_spline(x: Tensor, knots: Tensor, degree: int) -> Tensor:
    centers = (knots[: -degree - 1] + knots[degree + 1 :]) / 2
    distance = ((x - centers) * ((len(knots) - 1) / (knots[-1] - knots[0]))).abs()
    outer = ((degree + 1) / 2 - distance).relu()
    if degree == 1:
        return outer
    inner = (outer - 1).relu()
    return torch.sub(outer**degree, inner**degree, alpha=degree + 1) / math.factorial(degree)


def _expand_spline(x: Tensor, knots: Tensor, degree: int) -> Tensor:
    """The Cox-de Boor recursion, for any knots."""
    offsets = x - knots
    terms = ((offsets[..., :-1, :] >= 0) & (offsets[..., 1:, :] < 0)).to(x.dtype)
    for order in range(1, degree + 1):
        rising = offsets[..., :-order, :] / (knots[order:] - knots[:-order]) * terms
        terms = rising[..., :-1, :] + (terms - rising)[..., 1:, :]
    return terms


def with_reference_layers(model: nn.Module) -> nn.Module:
    """Returns a copy of `model` in which a `Reference` replaces each KAN layer."""
    model = copy.deepcopy(model)
    for name, module in list(model.named_modules()):
        if isinstance(module, kk.KANLayer):
            model.set_submodule(name, Reference(module))
    return model


class InKAN(nn.Module):
    """inkan's cubic spline layer, with the bias that it lacks."""

    def __init__(self, layer: kk.KANLayer) -> None:
        super().__init__()
        import inkan

        assert layer.base_weight is not None and layer.bias is not None
        self.layer = inkan.KANLayer(layer.in_features, layer.out_features, layer.terms - 3)
        self.layer.to(layer.weight)
        self.bias = copy.deepcopy(layer.bias)
        with torch.no_grad():
            self.layer.spline_weight.copy_(layer.weight.mT)
            self.layer.base_weight.copy_(layer.base_weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x).add_(self.bias)


class EfficientKAN(nn.Module):
    """A spline layer computed as in efficient-kan: the textbook recursion and two matmuls."""

    def __init__(self, layer: kk.KANLayer) -> None:
        super().__init__()
        basis, layer = layer.basis.description, copy.deepcopy(layer)
        assert isinstance(basis, kk.BSpline) and layer.base_weight is not None
        self.degree, self.base_weight, self.bias = basis.degree, layer.base_weight, layer.bias
        self.weight = nn.Parameter(layer.weight.detach().mT.flatten(1))
        self.knots = nn.Buffer(layer.basis.tensors()[0].T.to(layer.weight.dtype).contiguous())

    def forward(self, x: Tensor) -> Tensor:
        points, knots = x[..., None], self.knots  # (..., in, 1) and (in, knots)
        terms = ((knots[:, :-1] <= points) & (points < knots[:, 1:])).to(x.dtype)
        for order in range(1, self.degree + 1):
            start, end = knots[:, : -order - 1], knots[:, order + 1 :]
            rising = (points - start) / (knots[:, order:-1] - start)
            falling = (end - points) / (end - knots[:, 1:-order])
            terms = rising * terms[..., :-1] + falling * terms[..., 1:]
        return linear(terms.flatten(-2), self.weight) + linear(silu(x), self.base_weight, self.bias)


def use_static_compilation() -> AbstractContextManager:
    """Makes torch.compile specialise on every case, never generalise or fall back to eager."""
    import torch._dynamo

    return torch._dynamo.config.patch(
        recompile_limit=10_000, accumulated_recompile_limit=10_000, automatic_dynamic_shapes=False
    )


def make_bare_matmuls(layer: kk.KANLayer) -> nn.Linear:
    """Returns the lower bound: the layer's matmuls alone, on an already expanded input."""
    depth = layer.in_features * (layer.terms + 1 if layer.form == "edgewise" else 1)
    device, dtype = layer.weight.device, layer.weight.dtype
    return nn.Linear(depth, layer.out_features, bias=False, device=device, dtype=dtype)
