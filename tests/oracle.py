"""The layers and their gradients in NumPy and SciPy, in float64, from the stored state alone."""

from typing import NamedTuple

import numpy as np
import torch
from scipy import special, stats
from scipy.interpolate import BSpline

# Float32 has the documented 1e-5. Half precision rounds two operands and the result.
TOLERANCE = {
    torch.float64: 1e-12,
    torch.float32: 1e-5,
    torch.bfloat16: 1.5 * torch.finfo(torch.bfloat16).eps,
    torch.float16: 1.5 * torch.finfo(torch.float16).eps,
}
_MIN_WIDTH = 1e-4


class Terms(NamedTuple):
    """Each array is (rows, terms, in)."""

    values: np.ndarray
    derivatives: np.ndarray  # with respect to x
    parameter_derivatives: dict  # by state key


def array(tensor):
    return tensor.detach().cpu().double().numpy()


def splines(knots, degree, x, derivative=0):
    """(rows, terms, in), with half-open intervals."""
    term_count = len(knots) - degree - 1
    result = np.zeros((len(x), term_count, x.shape[1]))
    for i, t in enumerate(np.broadcast_to(knots, (len(knots), x.shape[1])).T):
        steps = np.arange(1, degree + 1) * (t[-1] - t[0])
        padded = np.concatenate([t[0] - steps[::-1], t, t[-1] + steps])
        in_bounds = (x[:, i] >= t[0]) & (x[:, i] < t[-1])
        spline = BSpline(padded, np.eye(term_count + 2 * degree)[:, degree:-degree], degree)
        result[in_bounds, :, i] = spline(x[in_bounds, i], nu=derivative)
    return result


def _evaluate_bspline(x, term_count, knots):
    degree = len(knots) - term_count - 1
    return splines(knots, degree, x[:, 0]), splines(knots, degree, x[:, 0], 1), {}


def _evaluate_sine(x, term_count, frequency, phase):
    sin, cos = np.sin(frequency * x + phase), np.cos(frequency * x + phase)
    return sin, frequency * cos, {"frequency": cos * x, "phase": cos}


def _evaluate_fourier(x, term_count, frequency):
    cos, sin = np.cos(frequency * x), np.sin(frequency * x)
    return np.hstack([cos, sin]), np.hstack([-frequency * sin, frequency * cos]), {}


def _evaluate_radial(function, x, center, width, names):
    """`function` maps z to its value and derivative. `names` are of the center and the width."""
    size = np.maximum(abs(width), _MIN_WIDTH)
    z = (x - center) / size
    values, derivatives = function(z)
    width_derivatives = -derivatives * z / size * np.sign(width) * (abs(width) > _MIN_WIDTH)
    others = dict(zip(names, (-derivatives / size, width_derivatives), strict=True))
    return values, derivatives / size, others


def _evaluate_rbf(x, term_count, offset, width, grid):
    def evaluate_gaussian(z):
        return np.exp(-(z**2)), -2 * z * np.exp(-(z**2))

    return _evaluate_radial(evaluate_gaussian, x, grid + offset, width, ("offset", "width"))


def _evaluate_wavelet(x, term_count, shift, scale, grid):
    def evaluate_hat(z):
        """The normal density's negated second derivative, with a unit norm, and its derivative."""
        density = stats.norm.pdf(z) * np.sqrt(8 * np.sqrt(np.pi) / 3)
        return -special.eval_hermitenorm(2, z) * density, special.eval_hermitenorm(3, z) * density

    return _evaluate_radial(evaluate_hat, x, grid + shift, scale, ("shift", "scale"))


def _evaluate_chebyshev(x, term_count, order):
    n, t = order.astype(int), np.tanh(x)
    return special.eval_chebyt(n, t), n * special.eval_chebyu(n - 1, t) * (1 - t**2), {}


def _evaluate_jacobi(x, term_count, alpha, beta):
    n, t = np.arange(term_count)[:, None], np.tanh(x)
    lower = special.eval_jacobi(np.maximum(n - 1, 0), alpha + 1, beta + 1, t) * (n > 0)
    derivatives = (n + alpha + beta + 1) / 2 * lower * (1 - t**2)
    return special.eval_jacobi(n, alpha, beta, t), derivatives, {}


def _evaluate_legendre(x, term_count):
    values = special.eval_legendre(np.arange(term_count)[:, None], np.tanh(x))
    return values, _evaluate_jacobi(x, term_count, 0, 0)[1], {}


def _evaluate_bernstein(x, term_count, power, complement_power, log_binomial):
    degree, t = power + complement_power, special.expit(x)
    rounding = np.exp(log_binomial) / special.comb(degree, power)  # of the stored factor
    values = stats.binom.pmf(power, degree, t) * rounding
    return values, values * (power - degree * t), {}


# A basis is recognised by the names of its tensors.
_BASES = {
    ("knots",): _evaluate_bspline,
    ("frequency", "phase"): _evaluate_sine,
    ("frequency",): _evaluate_fourier,
    ("grid", "offset", "width"): _evaluate_rbf,
    ("grid", "scale", "shift"): _evaluate_wavelet,
    ("order",): _evaluate_chebyshev,
    ("alpha", "beta"): _evaluate_jacobi,
    (): _evaluate_legendre,
    ("complement_power", "log_binomial", "power"): _evaluate_bernstein,
}


def terms(state, term_count, x):
    tensors = {key[6:]: value for key, value in state.items() if key.startswith("basis.")}
    values, derivatives, others = _BASES[tuple(sorted(tensors))](x[:, None], term_count, **tensors)
    return Terms(values, derivatives, {f"basis.{name}": value for name, value in others.items()})


def evaluate_activation(name, x):
    """The base activation and its derivative."""
    if name == "silu":
        return x * special.expit(x), special.expit(x) * (1 + x * special.expit(-x))
    if name == "gelu":
        return x * special.ndtr(x), special.ndtr(x) + x * stats.norm.pdf(x)
    if name == "relu":
        return np.maximum(x, 0), 1.0 * (x > 0)
    if name == "tanh":
        return np.tanh(x), 1 - np.tanh(x) ** 2
    assert name in ("identity", None), name
    return x, np.ones_like(x)


def _contract(state, grad_y, basis_terms, activation, transform):
    """The output and every gradient. `transform(factor, is_term)` is applied to each factor."""
    values, derivatives, base, base_derivative = (
        transform(factor, True) for factor in (*basis_terms[:2], *activation)
    )
    in_features, mask = base.shape[1], state.get("mask", 1)
    grad_y, weight = transform(grad_y, False), transform(state["weight"], False)
    base_weight = transform(state.get("base_weight", np.zeros(in_features)), False)
    result = {"bias": grad_y.sum(0)}
    if "amplitude" in state:
        weight, amplitude = weight * mask, transform(state["amplitude"], False)
        curves, grad_curves = (amplitude * values).sum(1) + base_weight * base, grad_y @ weight
        result["y"], result["weight"] = curves @ weight.T, grad_y.T @ curves * mask
        result["amplitude"] = (grad_curves[:, None] * values).sum(0)
        result["base_weight"] = (grad_curves * base).sum(0)
        grad_terms, grad_base = grad_curves[:, None] * amplitude, grad_curves * base_weight
    else:
        mask = np.broadcast_to(mask, (len(weight), in_features))
        weight, base_weight = weight * mask[:, None], base_weight * mask
        result["y"] = np.tensordot(values, weight, ([1, 2], [1, 2])) + base @ base_weight.T
        result["weight"] = np.tensordot(grad_y, values, (0, 0)) * mask[:, None]
        result["base_weight"] = grad_y.T @ base * mask
        grad_terms, grad_base = np.tensordot(grad_y, weight, 1), grad_y @ base_weight
    result["y"] = result["y"] + transform(state.get("bias", np.zeros(1)), False)
    result["x"] = (grad_terms * derivatives).sum(1) + grad_base * base_derivative
    for name, derivative in basis_terms.parameter_derivatives.items():
        total = (grad_terms * transform(derivative, True)).sum(0)
        result[name] = total if total.shape == state[name].shape else total.sum(1, keepdims=True)
    return result


def results(layer, x, grad_y):
    """Each result's exact value, and the norm that it would have without cancellation."""
    state = {name: array(tensor) for name, tensor in layer.state_dict().items()}
    x = array(x).reshape(-1, layer.in_features)
    grad_y = array(grad_y).reshape(-1, layer.out_features)
    factors = (
        state,
        grad_y,
        terms(state, layer.terms, x),
        evaluate_activation(layer.base_activation, x),
    )
    expected = _contract(*factors, lambda factor, is_term: factor)
    # A term's rounding error does not vanish where the term does.
    squares = _contract(*factors, lambda factor, is_term: factor**2 + 0.01 * is_term)
    return expected, {name: np.sqrt(square.sum()) for name, square in squares.items()}


def assert_matches(layer, x, grad_y, actual, dtype=None):
    expected, norms = results(layer, x, grad_y)
    for name, tensor in actual.items():
        error = np.linalg.norm(array(tensor).reshape(expected[name].shape) - expected[name])
        norm = max(np.linalg.norm(expected[name]), norms[name])
        tolerance = TOLERANCE[dtype or x.dtype]
        assert error <= tolerance * norm, f"{name} has a relative error of {error / norm:.1e}"
