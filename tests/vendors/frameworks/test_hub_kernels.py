"""The real `kernels` package. run.sh starts this under `run --fa3`, with the Hub switched off."""

import pytest

from flash_attn_compat import explain
from tests.support.tiny_transformers import MASKS, assert_same_tokens, batch, pair


@pytest.mark.parametrize(
    ("repository", "kind"),
    [
        ("flash-attn2", "llama"),
        ("metal-flash-sdpa", "llama"),
        ("aiter-flash-attn", "mistral"),
        ("vllm-flash-attn3", "gpt_oss"),
    ],
)
def test_transformers_loads_a_hub_kernel_by_name(repository, kind):
    with pytest.warns(RuntimeWarning, match=f"stands in for kernels-community/{repository}"):
        ours, eager = pair(f"kernels-community/{repository}", kind)
    assert_same_tokens(ours, eager, batch(MASKS["left"]))
    assert explain(ours, **batch(MASKS["left"])).backend
