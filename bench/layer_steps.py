"""Builds, compiles, checks and measures the implementations of one layer job."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

import baselines
import kan_kernels as kk
import measure
from kan_kernels.backends.constraints import use_constraints
from layer_suite import OURS, LayerJob

_BOUNDS = ("matmuls", "linear")  # they compute another function than the layer does
_EAGER_WARM_UP_ROWS = 256  # its expansions take gigabytes, and all workers warm up at once
_MIN_HOST_BUDGET = 0.1


class TimingOptions(NamedTuple):
    device: torch.device
    backend: str
    budget: float  # seconds per measurement
    use_graph: bool


class _LookupLayer(nn.Module):
    def __init__(self, layer: kk.KANLayer) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        with use_constraints(backend="auto", path="lookup"):
            return self.layer(x)


def _compile_module(module: nn.Module) -> nn.Module:
    return torch.compile(module, dynamic=False, fullgraph=True)  # type: ignore[return-value]


_BUILDERS: dict[str, Callable[[kk.KANLayer], nn.Module]] = {
    OURS: lambda layer: layer,
    "kan_kernels_compiled": _compile_module,
    "lookup": _LookupLayer,
    "eager": baselines.Reference,
    "compiled": lambda layer: _compile_module(baselines.Reference(layer)),
    "inkan": baselines.InKAN,
    "efficient_kan": baselines.EfficientKAN,
    "matmuls": baselines.make_bare_matmuls,
    "linear": lambda layer: nn.Linear(layer.in_features, layer.out_features).to(layer.weight),
}


def build_implementations(job: LayerJob, device: torch.device) -> dict[str, nn.Module]:
    names, layer = (OURS, *job.baselines), job.case.make_layer(device)
    if job.group != "laplacian":
        return {name: _BUILDERS[name](layer) for name in names}
    row_count, _, width = job.case.shape
    later_cases = (job.case._replace(shape=(row_count, width, size)) for size in (width, 1))
    layers = [layer, *(case.make_layer(device) for case in later_cases)]
    return {name: nn.Sequential(*map(_BUILDERS[name], layers)) for name in names}


def run_step(module: nn.Module, x: Tensor, grad_y: Tensor) -> tuple[Tensor, Tensor]:
    """Computes all gradients. Returns the output and grad_x."""
    y = module(x)
    return y.detach(), torch.autograd.grad(y, [x, *module.parameters()], grad_y)[0]


def run_laplacian_step(module: nn.Module, x: Tensor, _: Tensor) -> tuple[Tensor]:
    """Computes the parameters' gradients of the loss mean((Δu + u)²). Returns the residual."""
    u = module(x)[:, 0]
    (grad_x,) = torch.autograd.grad(u.sum(), x, create_graph=True)
    residual = u
    for index in range(x.shape[1]):
        (hessian_row,) = torch.autograd.grad(grad_x[:, index].sum(), x, create_graph=True)
        residual = residual + hessian_row[:, index]
    torch.autograd.grad(residual.square().mean(), list(module.parameters()))
    return (residual.detach(),)


def prepare_job(job: LayerJob, options: TimingOptions) -> Callable[[], dict]:
    """Compiles every implementation, and returns the function that measures them."""
    with _use_options(job, options):
        modules = build_implementations(job, options.device)
        _warm_up_modules(job, modules, options.device)
    return partial(_measure_job, job, options, modules)


def _measure_job(job: LayerJob, options: TimingOptions, modules: dict[str, nn.Module]) -> dict:
    with _use_options(job, options):
        return _measure_modules(job, options, modules)


@contextmanager
def _use_options(job: LayerJob, options: TimingOptions) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(kk.use_backend(options.backend))
        stack.enter_context(job.case.use_precision())
        stack.enter_context(baselines.use_static_compilation())
        if options.device.type == "cuda":
            torch.cuda.set_device(options.device)
            stack.callback(torch.cuda.empty_cache)  # the other workers need the memory
            # No autograd node may belong to another stream than the one that is captured.
            stack.enter_context(torch.cuda.stream(measure.get_capture_stream(options.device)))
        yield
        measure.read_clock(options.device)  # raises an asynchronous error in the job that caused it


def _make_steps(
    job: LayerJob, modules: dict[str, nn.Module], x: Tensor, grad_y: Tensor
) -> dict[str, partial]:
    step = run_laplacian_step if job.group == "laplacian" else run_step
    inputs = dict.fromkeys(modules, x)
    if isinstance(matmuls := modules.get("matmuls"), nn.Linear):
        inputs["matmuls"] = x.new_empty(len(x), matmuls.in_features).normal_().requires_grad_()
    return {name: partial(step, module, inputs[name], grad_y) for name, module in modules.items()}


def _warm_up_modules(job: LayerJob, modules: dict[str, nn.Module], device: torch.device) -> None:
    x, grad_y = job.case.make_inputs(device)
    for name, module in modules.items():
        row_count = _EAGER_WARM_UP_ROWS if name == "eager" else len(x)
        rows = x[:row_count].detach().requires_grad_()
        _make_steps(job, {name: module}, rows, grad_y[:row_count])[name]()


def _measure_differences(steps: dict[str, partial]) -> dict[str, float]:
    """Returns each baseline's largest relative difference from our results."""
    expected = [tensor.float() for tensor in steps[OURS]()]
    differences = {}
    for name, step in list(steps.items())[1:]:
        actual = step()  # of every baseline, so that no one-time allocation counts in its peak
        if name not in _BOUNDS:
            errors = [(a - e).norm() / e.norm() for a, e in zip(actual, expected, strict=True)]
            differences[name] = float(f"{torch.stack(errors).max().item():.1e}")
    return differences


def _measure_modules(job: LayerJob, options: TimingOptions, modules: dict[str, nn.Module]) -> dict:
    device, budget = options.device, options.budget
    x, grad_y = job.case.make_inputs(device)
    steps = _make_steps(job, modules, x, grad_y)
    differences = _measure_differences(steps)
    peaks = {name: measure.measure_peak_bytes(step, device) for name, step in steps.items()}
    functions = {("step_ms", name): step for name, step in steps.items()}
    # The forward pass is that of training, so that no baseline is compiled a second time.
    for name, step in steps.items():
        module, module_input, _ = step.args
        functions["forward_ms", name] = partial(module, module_input)
    use_graph = device.type == "cuda" and options.use_graph and job.group != "no_graph"
    if not use_graph and budget > 0:
        budget = max(budget, _MIN_HOST_BUDGET)
    seconds = measure.time_functions(functions, device, budget / 2, use_graph=use_graph)
    milliseconds = {
        key: {name: float(f"{1000 * seconds[key, name]:.4g}") for name in steps}
        for key in ("forward_ms", "step_ms")
    }
    layer_types = (kk.KANLinear, kk.DimwiseKANLinear)
    layer = next(module for module in modules[OURS].modules() if isinstance(module, layer_types))
    return milliseconds | {
        "peak_bytes": peaks,
        "difference": differences,
        "cuda_graph": use_graph,
        "plan": str(layer.explain(x)),
    }
