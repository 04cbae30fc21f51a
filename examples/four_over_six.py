"""Four-over-six (Cook et al. 2025): NVFP4, with each block scaled to 4 or to 6 as it errs less.

tightfit.register_format("fours", like="nvfp4", scale=four_or_six)
python train.py precision.format=fours \
    '+precision.formats.fours={like:nvfp4,scale:examples.four_over_six.four_or_six}'
"""

import torch
from torch import Tensor

import tightfit


def four_or_six(blocks: Tensor) -> Tensor:
    largest = torch.linalg.vector_norm(blocks, torch.inf, dim=1, keepdim=True)
    # A scale is stored in E4M3, so each candidate is judged as it will be stored.
    unit = (2 * largest.max() / (6 * 448)).clamp(min=1e-30)
    four, six = (tightfit.quantize(largest / top / unit, "e4m3") * unit for top in (4, 6))

    def error(x: Tensor, scales: Tensor) -> Tensor:
        return (tightfit.quantize(x / scales, "e2m1") * scales - x).square().sum(1)

    # In eighths, since the scratch would otherwise count in the step peak several times over.
    parts = zip(blocks.chunk(8), four.chunk(8), six.chunk(8), strict=True)
    is_four = torch.cat([error(x, to_four) < error(x, to_six) for x, to_four, to_six in parts])
    return torch.where(is_four[:, None], four, six)
