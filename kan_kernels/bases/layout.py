"""Allocation and reduction of (terms, in, rows) tensors in either of two memory layouts.

If x (in, rows) is contiguous, so are its terms. Otherwise x is the transpose of a contiguous
matrix, and its terms are stored as (rows, terms, in). Both flatten to a matrix without a copy.
"""

import torch
from torch import Tensor

from .derivatives import attach_identity

_MIN_BMM_ROWS = 256  # with fewer, the extra calls cost more than the temporary that bmm avoids


def allocate_terms(x: Tensor, count: int) -> Tensor:
    """An uninitialised (count, in, rows) tensor in the layout of x."""
    in_features, row_count = x.shape
    shape = (count, in_features, row_count)
    if x.is_contiguous():
        return x.new_empty(shape)
    return x.new_empty_strided(shape, (in_features, 1, count * in_features))


def flatten_terms(terms: Tensor) -> Tensor:
    """(terms, in, rows) -> (terms·in, rows)"""
    if terms.stride(1) < terms.stride(2) and terms.stride(0) != terms.shape[1]:
        return terms.permute(2, 0, 1).flatten(1).T  # a copy that retains the innermost dimension
    return terms.flatten(0, 1)


def sum_terms(terms: Tensor, weights: Tensor | None = None) -> Tensor:
    """Σ_m terms[m, i, n] · weights[m, i or 0, 0], as (in, rows) in the layout of `terms`."""
    if weights is not None:
        if terms.stride(2) == 1 and terms.shape[2] >= _MIN_BMM_ROWS:
            weights = weights.permute(1, 2, 0).expand(terms.shape[1], 1, len(terms)).contiguous()
            return torch.bmm(weights, terms.transpose(0, 1)).squeeze(1)
        terms = terms * weights
    # The result of a reduction is contiguous, which is slow unless the input has the same order.
    return terms.mT.sum(0).T if terms.stride(1) < terms.stride(2) else terms.sum(0)


def sum_rows(terms: Tensor, weights: Tensor) -> Tensor:
    """Σ_n terms[m, i, n] · weights[i, n], as (terms, in, 1)."""
    if terms.stride(2) == 1 and terms.shape[2] >= _MIN_BMM_ROWS:
        return torch.bmm(weights.unsqueeze(1), terms.permute(1, 2, 0)).permute(2, 0, 1)
    return (terms * weights).sum(2, keepdim=True)


def materialize(tensor: Tensor) -> Tensor:
    """Makes Inductor store `tensor`, instead of computing it again wherever it is broadcast."""
    value = tensor.detach().contiguous()
    value = value.as_strided(value.shape, value.stride())
    # Inductor 2.11 generates invalid code for the backward of as_strided.
    return attach_identity(tensor, value) if tensor.requires_grad else value
