"""The records that the planner takes and returns."""

from typing import NamedTuple

from ..utils.problem import KernelConfig, Problem

__all__ = ["Constraints", "KernelConfig", "Plan", "Problem"]

TRITON_PATHS = ("direct", "fused", "hybrid", "expanded")
PATHS = (*TRITON_PATHS, "lookup", "chunked", "reference")
# The tunable kernels of each Triton path: the forward kernel, then the backward ones.
PATH_KERNELS = {
    "direct": ("direct_forward", "direct_backward"),
    "fused": ("fused_forward", "fused_input_gradient", "fused_weight_gradient"),
    "hybrid": ("fused_forward", "fused_input_gradient"),
    "expanded": ("expand_forward", "expand_backward"),
}

KernelConfigs = tuple[tuple[str, KernelConfig], ...]


class Constraints(NamedTuple):
    """What a plan must satisfy. None leaves the choice to the planner."""

    backend: str = "auto"
    path: str | None = None  # of both passes
    block_rows: int | None = None  # the rows that a blocked path processes at a time
    configs: KernelConfigs = ()  # pairs of a kernel's name and its configuration


class Plan(NamedTuple):
    """How a call runs. The two passes can take different Triton paths."""

    problem: Problem
    path: str
    block_rows: int | None = None
    backward_path: str = ""
    forward_config: KernelConfig | None = None
    backward_configs: tuple[KernelConfig, ...] = ()
    packed_block_rows: int | None = None  # `block_rows` where grad_y needs a packed copy
    scratch_bytes: int = 0  # of the expanded path, apart from one copy of the weights

    @property
    def backend(self) -> str:
        return "triton" if self.path in TRITON_PATHS else "torch"

    def __repr__(self) -> str:
        problem = self.problem
        lines = [
            f"{problem.form} {problem.row_count}×{problem.in_features}→{problem.out_features}, "
            f"{problem.term_count} terms, {problem.precision} on {problem.device}",
            f"  forward:  {self.path}",
        ]
        if self.forward_config is not None:
            lines.append(_describe_kernel(PATH_KERNELS[self.path][0], self.forward_config))
        lines.append(f"  backward: {self.backward_path}")
        names = PATH_KERNELS.get(self.backward_path, ())[1:]
        lines += map(_describe_kernel, names, self.backward_configs)
        if self.block_rows is not None:
            scratch = (
                f", {self.scratch_bytes / 1e6:.1f} MB of scratch" if self.scratch_bytes else ""
            )
            lines.append(f"  blocks of {self.block_rows} rows{scratch}")
        return "\n".join(lines)


def _describe_kernel(name: str, config: KernelConfig) -> str:
    fields = ", ".join(f"{field}={value}" for field, value in config._asdict().items())
    return f"    {name}_kernel: {fields}"
