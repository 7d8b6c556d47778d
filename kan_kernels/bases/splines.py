"""B-splines and their derivatives on a tensor of knots.

The Cox-de Boor recursion runs on the steps S_j = B_j + B_{j+1} + …, which increase from 0 to 1. A
step of one degree interpolates two of the degree below, so close knots cause no cancellation.

x is (in, rows), and knots are (count, in or 1, 1), or (count, in, rows) for a window at each entry.
"""

import torch
from torch import Tensor
from torch.nn.functional import softshrink

from .derivatives import attach_derivatives
from .layout import allocate_terms, materialize

# Knots count as uniform if their intervals differ by at most this many epsilons of an interval.
_UNIFORM_TOLERANCE = 32
# The interval length, by degree, at which the closed form's factor of 1 / degree! is 1.
_UNIT_LENGTHS = {2: 2 ** (-1 / 2), 3: 6 ** (-1 / 3)}


def compute_splines(x: Tensor, knots: Tensor, degree: int) -> Tensor:
    """The splines in differentiable operators."""
    first, last = knots[0], knots[-1]
    # The bounds prevent overflow. They lie outside the knots, so they affect no derivative.
    offsets = x.clamp(first - 1 - first.abs(), last + 1 + last.abs()) - knots
    steps = (offsets >= 0).to(x.dtype)
    for order in range(1, degree + 1):
        slopes = (steps[:-1] - steps[1:]) / _get_spans(knots, order)
        steps = torch.addcmul(steps[1:], offsets[:-order], slopes)
    return steps[:-1] - steps[1:]


def trace_splines(x: Tensor, knots: Tensor, degree: int) -> list[Tensor]:
    """Each spline as a tensor of its own, with its first derivative. knots[j] broadcasts against x.

    Nothing of the size of x is sliced, so torch.compile fuses the recursion into one loop.
    """
    constant = x.detach()
    bounded = constant.clamp(knots[0], knots[-1])  # prevents overflow
    offsets = [bounded - knot for knot in knots[:-1]]
    steps = [(constant >= knot).to(x.dtype) for knot in knots]
    for order in range(1, degree + 1):
        inverse_spans = materialize(_get_spans(knots, order).reciprocal())
        starts = range(len(steps) - 1)
        slopes = [(steps[j] - steps[j + 1]) * inverse_spans[j] for j in starts]
        steps = [steps[j + 1] + offsets[j] * slopes[j] for j in starts]
    return [
        attach_derivatives(x, steps[j] - steps[j + 1], [(slopes[j] - slopes[j + 1]) * degree])
        for j in range(len(steps) - 1)
    ]


def evaluate_splines(x: Tensor, knots: Tensor, degree: int, derivative_count: int) -> list[Tensor]:
    """The splines, then their first `derivative_count` ≤ degree derivatives, without autograd."""
    spacing = _get_uniform_spacing(knots) if degree in _UNIT_LENGTHS else None
    if spacing is not None and derivative_count <= 1:
        return _evaluate_closed_form(x, knots, degree, spacing, derivative_count == 1)
    return evaluate_recursion(x, knots, degree, derivative_count)


def evaluate_recursion(
    x: Tensor, knots: Tensor, degree: int, derivative_count: int
) -> list[Tensor]:
    """`evaluate_splines` on any knots."""
    has_jumps = derivative_count == degree
    bounded = x.clamp(knots[0], knots[-1])  # prevents overflow
    offsets = torch.sub(bounded, knots, out=allocate_terms(x, len(knots)))
    derivatives = [torch.ge(x, knots, out=torch.empty_like(offsets))] if has_jumps else []
    steps = offsets
    for order in range(1, degree + 1):
        inverse_spans = _get_spans(knots, order).reciprocal_()
        if order > 1 and order > degree - derivative_count:
            derivatives.insert(0, steps)
        fractions = offsets[:-order]
        fractions = fractions.mul_(inverse_spans) if order == degree else fractions * inverse_spans
        if order == 1:
            steps = fractions.clamp_(0, 1)
        else:
            steps = torch.lerp(steps[1:], steps[:-1], fractions, out=fractions)
        if derivatives:
            # The derivative of a step is a scaled difference of two steps of the degree below.
            factor = inverse_spans.mul_(order)
            derivatives = [(lower[:-1] - lower[1:]).mul_(factor) for lower in derivatives]
    return [tensor[:-1] - tensor[1:] for tensor in (steps, *derivatives)]


def make_windows(tensor: Tensor, length: int) -> Tensor:
    """(count, in) -> (length, starts·in), with tensor[s : s + length, i] in column s·in + i."""
    return tensor.unfold(0, length, 1).flatten(0, 1).T.contiguous()


def get_interior_knots(knots: Tensor, degree: int) -> Tensor:
    """(count, in) -> (in, grid_size - 1): the boundaries that `find_first_terms` searches."""
    return knots[degree + 1 : -degree - 1].T.contiguous()


def find_first_terms(x: Tensor, interior_knots: Tensor) -> Tensor:
    """For each entry of x, the first of degree + 1 consecutive splines that hold all non-zeros."""
    return torch.searchsorted(interior_knots, x.contiguous(), right=True)


def _get_spans(knots: Tensor, order: int) -> Tensor:
    return knots[order:] - knots[:-order]


def _get_uniform_spacing(knots: Tensor) -> float | None:
    if not knots.is_cpu:  # an accelerator would have to synchronise
        return None
    shortest, longest = map(float, torch.aminmax(knots.diff(dim=0)))
    tolerance = _UNIFORM_TOLERANCE * torch.finfo(knots.dtype).eps * shortest
    return (shortest + longest) / 2 if longest - shortest < tolerance else None


def _evaluate_closed_form(
    x: Tensor, knots: Tensor, degree: int, spacing: float, with_derivative: bool
) -> list[Tensor]:
    """A uniform spline of degree k = 2 or 3 is outer^k - (k + 1)·inner^k.

    `outer` is the distance to the outside of the support, and `inner` is one interval less.
    """
    unit, centers = _UNIT_LENGTHS[degree], knots[degree - 1 : -2]
    # Measured from each spline's own knot, so that rounding errors do not grow with the grid.
    offsets = torch.sub(x, centers, out=allocate_terms(x, len(centers)))
    if degree == 2:
        offsets.sub_(spacing / 2)
    outer = offsets.abs() if with_derivative else offsets.abs_()
    radius = x.new_full((), unit * (degree + 1) / 2)
    torch.sub(radius, outer, alpha=unit / spacing, out=outer).relu_()
    inner = softshrink(outer, unit)
    derivatives = []
    if with_derivative:
        factor = degree * unit / spacing
        if degree == 3:
            slopes = torch.addcmul(x.new_zeros(()), outer, outer, value=factor)
            slopes.addcmul_(inner, inner, value=-4 * factor)
        else:
            slopes = torch.sub(outer, inner, alpha=3).mul_(factor)
        derivatives.append(slopes.copysign_(offsets.neg_()))
    return [outer.pow_(degree).sub_(inner.pow_(degree), alpha=degree + 1), *derivatives]
