import pytest
import torch

from lmkiln.models.kernels import quick_fp32


@pytest.mark.parametrize("rows", [1, 37, 2048])
def test_quick_fp32_products_are_as_exact_as_fp32(rows):
    draw, before = torch.Generator().manual_seed(0), torch.backends.mkldnn.matmul.fp32_precision
    left, right = torch.randn(rows, 768, generator=draw), torch.randn(768, 512, generator=draw)
    exact = left.double() @ right.double()
    with quick_fp32(left.device):
        error = (left @ right - exact).norm() / exact.norm()
    assert error < 1e-5 < (left.bfloat16().double() @ right.double() - exact).norm() / exact.norm()
    assert torch.backends.mkldnn.matmul.fp32_precision == before
