"""Compiles what a plan would launch, for a GPU that need not be present, and reads the result."""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget

import kan_kernels as kk
from kan_kernels.backends.plan import Constraints, Plan
from kan_kernels.backends.planner import select_plan
from kan_kernels.kernels.bases import get_kernel_basis
from kan_kernels.kernels.launch import Launch, launch_observers
from kan_kernels.ops.execution import run_backward, run_forward
from kan_kernels.ops.signature import get_plan
from kan_kernels.utils.operands import Operands, flatten_record
from kan_kernels.utils.problem import DeviceProperties

# The SMs of a typical GPU, and the shared memory of one program in KiB.
ARCHITECTURES = {
    80: (108, 163),
    86: (82, 99),
    89: (128, 99),
    90: (132, 227),
    100: (148, 227),
    120: (170, 99),
}
TENSOR_MEMORY_COLUMNS = 512
Call = tuple[Launch, tuple]  # and its run-time arguments


def get_operands(layer: kk.KANLayer, x: torch.Tensor) -> Operands:
    tensors = (layer.weight, layer.amplitude, layer.base_weight, layer.bias, layer.mask)
    return Operands(x, *tensors, layer.basis.tensors())


def plan_for_architecture(
    layer: kk.KANLayer,
    operands: Operands,
    capability: int,
    constraints: Constraints,
    autocast_dtype: torch.dtype | None = None,
    allow_tf32: bool = False,
) -> Plan:
    basis, activation = layer.basis.description, layer.base_activation or "silu"
    arguments = (str(layer.form), basis, activation, operands, autocast_dtype, allow_tf32)
    problem = get_plan(*arguments, Constraints("torch")).problem
    problem = problem._replace(
        kernel_basis=get_kernel_basis(basis, len(operands.parameters), problem.dtype),
        properties=DeviceProperties(capability, ARCHITECTURES[capability][0]),
        unsupported_reason=None,
    )
    return select_plan(problem, constraints._replace(backend="triton"))


def record_launches(plan: Plan, basis: kk.Basis, operands: Operands) -> list[Call]:
    """The launches of one forward and backward pass on meta tensors, where none of them runs."""
    calls: list[Call] = []
    tensors = flatten_record(operands)
    flags = [tensor is not None and tensor.requires_grad for tensor in tensors]
    launch_observers.append(lambda *call: calls.append(call))
    try:
        with torch.no_grad():
            run_backward(plan, basis, tensors, run_forward(plan, basis, operands), flags)
    finally:
        launch_observers.pop()
    return calls


class StubDriver:
    def __init__(self, capability: int) -> None:
        self.capability = capability

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self) -> int:
        return self.capability  # Triton caches one target for each device index

    def get_current_stream(self, _: int) -> int:
        return 0


def compile_launch(call: Call, capability: int) -> Any:
    """This replaces Triton's driver, so the process can launch nothing afterwards."""
    launch, arguments = call
    triton.runtime.driver.set_active(StubDriver(capability))
    return launch.kernel.warmup(*arguments, grid=launch.grid, **launch.keywords)


class MachineCode(NamedTuple):
    registers: int
    stack_bytes: int
    instructions: list[tuple[int, str]]  # address and text

    def find_loops(self) -> list[list[str]]:
        """The bodies of the innermost loops."""
        spans = [
            (target, address)
            for address, text in self.instructions
            if (target := _get_branch_target(text)) is not None and target < address
        ]
        return [
            [text for address, text in self.instructions if start <= address <= end]
            for start, end in spans
            if not any(start <= a and b <= end and (a, b) != (start, end) for a, b in spans)
        ]

    def has_opcode(self, opcode: str) -> bool:
        return any(opcode in text for _, text in self.instructions)

    def find_hazards(self) -> set[int]:
        """The addresses of the instructions that write a left operand of a `wgmma` in flight.

        It follows both sides of every branch, with the registers of each uncommitted or pending
        group of matmuls as the state.
        """
        indices = {address: index for index, (address, _) in enumerate(self.instructions)}
        start: tuple[int, tuple[frozenset[int], ...]] = (0, (frozenset(),))
        hazards, visited, stack = set(), {start}, [start]
        while stack:
            index, groups = stack.pop()
            address, text = self.instructions[index]
            if any(group & _get_written_registers(text) for group in groups):
                hazards.add(address)
            groups = _advance_groups(groups, text)
            for successor in _get_successors(index, text, indices):
                if successor < len(indices) and (successor, groups) not in visited:
                    visited.add((successor, groups))
                    stack.append((successor, groups))
        return hazards


_MAX_PENDING_GROUPS = 64
_WITHOUT_DESTINATION = ("ST", "RED", "BRA", "BAR", "WARPSYNC", "NANOSLEEP", "HGMMA", "R2UR", "R2P")


def _advance_groups(groups: tuple[frozenset[int], ...], text: str) -> tuple[frozenset[int], ...]:
    """The last group is the open one."""
    if "HGMMA" in text:
        if operand := re.search(r"HGMMA\S*\s+R\d+,\s*R(\d+),", text):
            first = int(operand[1])
            groups = (*groups[:-1], groups[-1] | set(range(first, first + 4)))
        return (*groups, frozenset())[-_MAX_PENDING_GROUPS:] if "gsb0" in text else groups
    if wait := re.search(r"WARPGROUP.DEPBAR.LE gsb0, 0x(\w+)", text):
        return groups[-1 - int(wait[1], 16) :]
    return groups


def _get_written_registers(text: str) -> set[int]:
    match = re.match(r"(?:@!?U?P\w+\s+)?(\S+)\s+(?:P\w+,\s*)?R(\d+)\b", text)
    if not match or match[1].startswith(_WITHOUT_DESTINATION):
        return set()
    modifiers, count = match[1].split("."), 1
    if modifiers[0] == "LDSM" and modifiers[-1] in ("2", "4"):
        count = int(modifiers[-1])
    elif "128" in modifiers or modifiers[0] == "HMMA":
        count = 4
    elif {"64", "WIDE"} & set(modifiers) or match[1] == "CS2R":
        count = 2
    return set(range(int(match[2]), int(match[2]) + count))


def _get_branch_target(text: str) -> int | None:
    match = re.search(r"\bBRA\b.*0x([0-9a-f]+)", text)
    return int(match[1], 16) if match else None


def _get_successors(index: int, text: str, indices: dict[int, int]) -> Iterator[int]:
    if (target := _get_branch_target(text)) is not None:
        yield indices[target]
    if not re.fullmatch(r"BRA 0x\w+|EXIT", text.strip()):
        yield index + 1


def disassemble(compiled: Any) -> MachineCode:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack_bytes = re.findall(r"REG:(\d+) STACK:(\d+)", listing)[0]
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+([^;]+);", listing)
    instructions = [(int(address, 16), text) for address, text in lines]
    return MachineCode(int(registers), int(stack_bytes), instructions)
