"""The Gauss–Newton matrix of a model, built from its layers' structure.

One backward pass gives each row's gradient at every layer's output. Its outer product with the
layer's terms is that layer's block of the Jacobian.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .block import KANBlock, trace_blocks
from .losses import Loss

_BLOCK_ELEMENTS = 2**22


def list_parameters(block: KANBlock) -> list[Tensor]:
    """In the order of the Jacobian: weight, any base_weight, bias, and then the others."""
    layer = block.layer
    symbolic = block.symbolic.parameters() if block.symbolic else ()
    weights = [layer.weight] if layer.base_weight is None else [layer.weight, layer.base_weight]
    return [*weights, block.bias, *layer.basis.parameters(), *symbolic]


def evaluate_terms(block: KANBlock, x: Tensor) -> Tensor:
    """(rows, in) -> (terms, in, rows)"""
    basis = block.layer.basis
    parameters = [tensor.detach()[..., None] for tensor in basis.tensors()]
    return basis.description.evaluate_terms(block.clamp_input(x).T.contiguous(), *parameters)


def compute_normal_equations(
    blocks: Sequence[KANBlock], loss: Loss, x: Tensor, y: Tensor
) -> tuple[Tensor, Tensor]:
    """The Gauss–Newton matrix and the gradient of the mean loss."""
    sizes = [parameter.numel() for block in blocks for parameter in list_parameters(block)]
    hessian, gradient = x.new_zeros(sum(sizes), sum(sizes)), x.new_zeros(sum(sizes))
    chunk_rows, half = max(1, _BLOCK_ELEMENTS // sum(sizes)), sum(sizes) // 2
    for x_chunk, y_chunk in zip(x.split(chunk_rows), y.split(chunk_rows), strict=True):
        with torch.enable_grad():
            trace = trace_blocks(blocks, x_chunk.detach().requires_grad_())
        inputs = [activations.inputs.detach() for activations in trace]
        terms = [evaluate_terms(block, rows) for block, rows in zip(blocks, inputs, strict=True)]
        jacobian = x.new_empty(sum(sizes), len(x_chunk))
        for residual, factor in zip(
            *loss.factorize(trace[-1].nodes.detach(), y_chunk), strict=True
        ):
            sums = [activations.sums for activations in trace]
            with torch.enable_grad():  # `grad_outputs` would import SymPy, which takes a second
                product = (trace[-1].nodes * factor).sum()
            gradients = torch.autograd.grad(product, sums, retain_graph=True)
            parts = iter(jacobian.split(sizes))
            for arguments in zip(blocks, inputs, terms, gradients, strict=True):
                _write_jacobian(*arguments, parts)
            # The matrix is symmetric, so its upper right quarter is copied afterwards.
            hessian[:, :half].addmm_(jacobian, jacobian[:half].T)
            hessian[half:, half:].addmm_(jacobian[half:], jacobian[half:].T)
            gradient.addmv_(jacobian, residual)
    hessian[:half, half:] = hessian[half:, :half].T
    return hessian.div_(len(x)), gradient.div_(len(x))


def _write_jacobian(
    block: KANBlock, x: Tensor, terms: Tensor, grad_sums: Tensor, parts: Iterator[Tensor]
) -> None:
    """Fills one (elements, rows) part for each of the block's parameters."""
    layer, row_count, grad_rows = block.layer, len(x), grad_sums.T.contiguous()
    grad_edges = grad_rows[:, None] * layer.mask[..., None]
    torch.mul(grad_edges[:, None], terms, out=next(parts).view(-1, *terms.shape))
    if layer.base_weight is not None:
        torch.mul(grad_edges, block.apply_base_activation(x).T, out=next(parts).view_as(grad_edges))
    next(parts).copy_(grad_rows)
    # A copy of a parameter for each row receives that row's gradient.
    with torch.enable_grad():
        tensors = [t.detach()[..., None].expand(-1, -1, row_count) for t in layer.basis.tensors()]
        pairs = zip(tensors, layer.basis.tensors(), strict=True)
        learned = [c.requires_grad_() for c, t in pairs if isinstance(t, torch.nn.Parameter)]
        gradients: list[Tensor] = []
        if learned:
            terms = layer.basis.description.formula(block.clamp_input(x).T, *tensors)
            grad_terms = torch.einsum("omi,oin->min", layer.weight.detach(), grad_edges)
            gradients += torch.autograd.grad(terms, learned, grad_terms, materialize_grads=True)
        if block.symbolic:
            affine = block.symbolic.affine.detach().expand(row_count, -1, -1).requires_grad_()
            grad_values = grad_sums[:, block.symbolic.get_indices()[0]]
            grad_affine = torch.autograd.grad(block.symbolic(x, affine), affine, grad_values)[0]
            gradients.append(grad_affine.movedim(0, -1))
    for gradient in gradients:
        next(parts).copy_(gradient.reshape(-1, row_count))
