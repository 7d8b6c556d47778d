"""Compiles the launches of convolutions and of GroupRational for sm_90, and prints their spills."""

import torch

import kan_kernels as kk
import machine_code
from kan_kernels.backends import conv_blocks, conv_expanded
from kan_kernels.backends.conv_planner import select_conv_plan
from kan_kernels.backends.plan import Constraints
from kan_kernels.backends.rational import get_limit
from kan_kernels.kernels import rational
from kan_kernels.kernels.bases import get_kernel_basis
from kan_kernels.utils.operands import PerOperand, flatten_record, unflatten_record
from kan_kernels.utils.problem import DeviceProperties


def run_convolution(layer, shape):
    x = layer.weight.new_empty(shape, requires_grad=True)
    plan, basis = layer.explain(x), layer.basis.description
    operands = machine_code.get_operands(layer, x)
    problem = plan.problem._replace(
        kernel_basis=get_kernel_basis(basis, len(operands.parameters), x.dtype),
        properties=DeviceProperties(90, 132),
        unsupported_reason=None,
    )
    plan = select_conv_plan(
        problem, plan.geometry, shape, layer.weight.shape, Constraints("triton")
    )
    flags = [tensor is not None and tensor.requires_grad for tensor in flatten_record(operands)]
    call = (conv_expanded.BlockExpansion, plan, basis, operands)
    conv_blocks.backward(*call, conv_blocks.forward(*call), unflatten_record(PerOperand, flags))


def run_rational(width, dtype, flags):
    tensors = [torch.empty(999, width, dtype=dtype), *kk.GroupRational(width).parameters()]
    y = rational.launch_rational_forward(*tensors, get_limit(dtype))
    rational.launch_rational_backward(tensors, y, flags, get_limit(dtype))


def run_default_cases():
    run_convolution(kk.KANConv2d(32, 32, 3, padding=1, dtype=torch.bfloat16), (64, 32, 32, 32))
    run_rational(768, torch.bfloat16, [True, True, True])
    run_rational(8, torch.float16, [True, False, False])


def print_machine_code(run_cases=run_default_cases):
    calls = []
    machine_code.launch_observers.append(lambda *call: calls.append(call))
    with torch.device("meta"), torch.no_grad():
        run_cases()
    for call in calls:
        if call[0].name in ("pack_kernel", "reduce_kernel"):  # the linear layers' tests have them
            continue
        code = machine_code.disassemble(machine_code.compile_launch(call, 90))
        print(call[0].name, code.stack_bytes, code.registers, code.has_opcode("STG.E.128"))


if __name__ == "__main__":
    print_machine_code()
