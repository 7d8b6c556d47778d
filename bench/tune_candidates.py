"""The shapes and the kernel configurations that tune.py times."""

from collections.abc import Iterator

from cases import GPU_SHAPES, Case
from kan_kernels.utils.problem import KernelConfig, cdiv

_WIDTHS = ((8, 8), (16, 16), (32, 32), (64, 64), (784, 16), (784, 64), (128, 128), (16, 256))
_WIDTHS_OF_WIDE_LAYERS = ((256, 256), (768, 768))
# The benchmark's shapes come first, so that a run that is cut off has covered them.
SHAPES = (
    *GPU_SHAPES,
    *((2**24 // max(widths), *widths) for widths in ((16, 16), (32, 32), (784, 16), (128, 128))),
)
# These are bound by latency or by cuBLAS, so one basis stands for all.
SHARED_SHAPES = (
    *((rows, *widths) for rows in (128, 4096) for widths in _WIDTHS + _WIDTHS_OF_WIDE_LAYERS),
    (8, 64, 64),
    (65_536, 16, 256),
    (16_384, 512, 512),
    (128, 768, 3072),
)


def get_candidates(case: Case, path: str, kernel_name: str) -> list[KernelConfig]:
    row_count, in_features, out_features = case.shape
    is_dimwise = case.form == "dimwise"
    if path == "direct":
        tile_count = row_count * cdiv(in_features, 16) * cdiv(out_features, 64)
        is_plausible = out_features <= (256 if is_dimwise else 64) or tile_count <= 2**18
        fields = _list_direct(kernel_name, *case.shape, is_dimwise) if is_plausible else []
    elif path == "expanded":
        fields = _list_expansion(kernel_name, row_count, in_features, is_dimwise)
    elif (
        is_dimwise or max(in_features, out_features) <= 16 or row_count < 1024 or out_features > 768
    ):
        fields = []
    elif kernel_name == "fused_forward":
        fields = _list_fused_forward(out_features)
    elif out_features > 256:
        fields = []
    elif kernel_name == "fused_input_gradient":
        fields = _list_input_gradient(in_features, out_features)
    else:
        fields = _list_weight_gradient(in_features, out_features)
    return [KernelConfig(*values) for values in fields]


def _fit(size: int, *blocks: int) -> int:
    return next((block for block in blocks if size <= block), blocks[-1])


def _list_direct(
    kernel_name: str, row_count: int, in_features: int, out_features: int, is_dimwise: bool
) -> Iterator[tuple[int, ...]]:
    block_out = _fit(out_features, 16, 32, 64)
    has_few_rows = row_count * in_features < 2**19
    for block_rows in (16, 32) if has_few_rows else (32, 64):
        for unroll in (1, 2, 16):
            yield block_rows, 16, min(block_out, 32 if has_few_rows else 64), 1, 1, unroll
    if max(in_features, out_features) <= 16 and kernel_name == "direct_backward":
        return
    block_outs = {block_out, _fit(out_features, 16, 32, 64, 128, 256) if is_dimwise else block_out}
    for block_out in block_outs:
        for unroll, num_stages in ((2, 1), (2, 3), (16, 1)):
            if kernel_name == "direct_forward":
                for block_rows, block_in in (
                    ((16, 32), (64, 16)) if has_few_rows else ((64, 32), (128, 16))
                ):
                    yield block_rows, block_in, block_out, 4, num_stages, unroll
            else:
                for block_rows, block_in in (
                    ((16, 64), (32, 64), (64, 16)) if has_few_rows else ((32, 64), (64, 64))
                ):
                    yield block_rows, block_in, block_out, 4, num_stages, unroll


def _list_expansion(
    kernel_name: str, row_count: int, in_features: int, is_dimwise: bool
) -> Iterator[tuple[int, ...]]:
    if in_features < 64:
        tiles = [(2048 // _fit(in_features, 8, 16, 32, 64), _fit(in_features, 8, 16, 32, 64), 2, 4)]
    elif row_count < 1024:
        tiles = [(4, 128, 1, 4), (8, 64, 2, 4)]
    else:
        tiles = [
            (16, 64, 1, 2),
            (32, 64, 2, 4),
            (8, 64, 2, 1),
            (16, 64, 2, 4),
            (16, 64, 4, 4),
            (32, 64, 8, 4),
        ]
    is_pipelined = kernel_name == "expand_backward" and not is_dimwise
    for block_rows, block_in, vector, num_warps in tiles:
        for num_stages, unroll in ((3, 1), (3, 2), (1, 2)) if is_pipelined else ((1, 2),):
            yield block_rows, block_in, vector, num_warps, num_stages, unroll


def _get_output_tiles(out_features: int) -> tuple[int, int]:
    return (64, 3) if 128 < out_features <= 192 else (_fit(out_features, 16, 32, 64, 128, 256), 1)


def _list_fused_forward(out_features: int) -> Iterator[tuple[int, ...]]:
    tilings = {_get_output_tiles(out_features), _get_output_tiles(min(out_features, 128))}
    for block_out, out_tiles in tilings:
        tiles = [(64, 16, 4), (64, 32, 4), (128, 16, 8), (128, 32, 8)]
        tiles += [(128, 16, 4), (128, 32, 4)] if block_out * out_tiles <= 64 else []
        for block_rows, block_in, num_warps in tiles:
            for num_stages, unroll in ((3, 2), (2, 8)):
                yield block_rows, block_in, block_out, num_warps, num_stages, unroll, out_tiles


def _list_input_gradient(in_features: int, out_features: int) -> Iterator[tuple[int, ...]]:
    block_out = _fit(out_features, 16, 32, 64)
    out_tiles = cdiv(out_features, block_out)
    tiles = [(32, 64, 4), (64, 64, 4), (64, 64, 8)]
    tiles += [(32, 128, 8), (64, 128, 8)] if in_features > 64 else []
    for block_rows, block_in, num_warps in tiles:
        for num_stages, unroll in ((3, 1), (2, 2)):
            yield block_rows, block_in, block_out, num_warps, num_stages, unroll, out_tiles


def _list_weight_gradient(in_features: int, out_features: int) -> Iterator[tuple[int, ...]]:
    for block_out in {_fit(out_features, 16, 32, 64), _fit(out_features, 16, 32, 64, 128)}:
        for group_size in (1, 2, 3, 4, 8):
            if 64 <= group_size * block_out <= 256:
                for block_rows in (16, 32, 64):
                    for wave_count in (1, 3):
                        yield block_rows, 64, block_out, 4, 3, group_size, wave_count
