import pytest
import torch

from tests.support.attention import CASES, run


@pytest.mark.parametrize("name", ["gqa", "causal", "varlen-uneven-window", "decode-append", "decode-int8-token-pages"])
def test_route(shadow, name):
    run(CASES[name], "npu", torch.float16, "npu", backward=False, lse=False, may_decline=False)
    assert shadow.kernels and all(kernel.startswith("aclnnPromptFlashAttention") for kernel in shadow.kernels)
