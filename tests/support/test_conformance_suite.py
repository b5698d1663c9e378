"""The conformance suite asks for everything that a request can hold, and can fail."""

import pytest
import torch

import flash_attn_compat as fa
from flash_attn_compat._core.attention.op import ATTENTION
from flash_attn_compat._core.dispatch.fields import flat

from .attention import CASES, MASK_CASES, prepare, run


def test_the_cases_set_every_field_of_a_request(monkeypatch):
    requests = []
    monkeypatch.setattr(ATTENTION, "route", requests.append)
    for case in (CASES | MASK_CASES).values():
        call, kwargs = prepare(case, torch.float32, backward=case.differentiable)
        fa.explain(call.fn, **kwargs, backend="vanilla")
    given = {
        field
        for request in requests
        for field, value in flat(request).items()
        if torch.is_tensor(value) or value != ATTENTION.fields[field].default
    }
    # test_dialects.py has the calls with these.
    assert ATTENTION.fields.keys() - given == {"fp8_q", "cu_seqlens_k_new", "rotary_seqlens"}


@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith("no-")])
def test_an_output_that_is_five_percent_too_large_fails(name, monkeypatch):
    forward = ATTENTION.reference.forward

    def too_large(request):
        result = forward(request)
        return result._replace(out=result.out * 1.05)

    monkeypatch.setattr(ATTENTION.reference, "forward", too_large)
    with pytest.raises(AssertionError, match="out is off"):
        run(CASES[name], "vanilla", torch.bfloat16, backward=False)
