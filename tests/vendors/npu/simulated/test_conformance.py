from dataclasses import replace

import pytest
import torch

from tests.support.attention import CASES, MASK_CASES, random_case, random_masked_case, run
from tests.vendors.npu.simulation.machine import MACHINE

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
BLOCKS = {
    f"{name}-{block[0]}x{block[1]}": replace(CASES[name], sparse="mask", block=block, seed=index)
    for index, name in enumerate(
        ["gqa", "causal", "causal-long", "causal-fewer-queries", "causal-more-queries", "window-causal",
         "window-two-sided", "window-right", "sinks-empty-rows", "head-dim-v-larger", "varlen-uneven",
         "varlen-uneven-causal", "varlen-pages-48", "decode-leftpad", "prefill-int8"]
    )
    for block in [(128, 128), (24, 128)]
}  # fmt: skip


def check(case, dtype, chip="910B", **options):
    """Whatever the chip can do must be served. Dropout has tests of its own, since its mask cannot be shown."""
    case = replace(case, softcap=0.0, dropout=0.0)
    if chip != "950":
        case = replace(case, quantized=case.quantized.replace("fp8", "int8"), descales=False)
    if case.attn_bias:  # the suite would ask for its gradient. test_gradients.py trains beside a constant one
        options["backward"] = False
    run(case, "npu", dtype, "npu", may_decline=False, **options)
    assert not (MACHINE.calls and MACHINE.aicpu)  # an empty call goes to vanilla


@pytest.mark.parametrize(("chip", "dtype"), [("910B", torch.bfloat16), ("950", torch.float16)], ids=str)
@pytest.mark.parametrize("name", [*CASES, *BLOCKS])
def test_case(boot, name, chip, dtype):
    boot(chip)
    check((CASES | BLOCKS)[name], dtype, chip)


@pytest.mark.parametrize("seed", range(120))
def test_random_call(boot, seed):
    boot(chip := ("910B", "950", "A3", "950")[seed % 4], cann="8.3.RC1" if seed % 8 == 2 else "9.0.0")
    check(random_case(seed), DTYPES[seed % 3], chip, backward=seed % 5 > 0, lse=seed % 7 > 1)


@pytest.mark.parametrize(("index", "name"), list(enumerate(MASK_CASES)))
def test_masks(index, name):
    case = MASK_CASES[name]
    check(replace(case, bias_dtype=case.bias_dtype.replace("64", "32")), DTYPES[index % 3])


@pytest.mark.parametrize("seed", range(40))
def test_random_masks(seed):
    check(random_masked_case(seed), DTYPES[seed % 3])


@pytest.mark.parametrize("release", ["2.6.0", "2.7.1", "2.9.0", "2.10.0", "2.14.0"])
@pytest.mark.parametrize(
    "name",
    ["window-two-sided", "varlen-uneven-sinks", "alibi", "varlen-alibi", "decode-pages-128", "decode-int8-token",
     "chunked-prefill-pages", "mask-large-blocks", "indices-varlen", "decode-int4-token", "decode-qv"],
)  # fmt: skip
def test_release(boot, release, name):
    boot(release=release)
    check(CASES[name], torch.bfloat16)
