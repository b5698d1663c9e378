"""The conformance suite asks for everything that a request can hold, and can fail."""

import pytest
import torch

import flash_attn_compat as fa
from flash_attn_compat._core.attention.op import ATTENTION
from flash_attn_compat._core.attention.request import Request

from .attention import CASES, prepare, run


def test_the_cases_set_every_field_of_a_request(monkeypatch):
    requests = []
    monkeypatch.setattr(ATTENTION, "route", requests.append)
    for case in CASES.values():
        call, kwargs = prepare(case, torch.float32, backward=case.differentiable)
        fa.explain(call.fn, **kwargs, backend="vanilla")
    unset = {
        field
        for field, default in Request._field_defaults.items()
        if not any(torch.is_tensor(value := getattr(request, field)) or value != default for request in requests)
    }
    assert unset == {"fp8_q"}  # a hint, whose calls have a dtype of their own and are in test_dialects.py


@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith("no-")])
def test_an_output_that_is_five_percent_too_large_fails(name, monkeypatch):
    forward = ATTENTION.reference.forward

    def too_large(request):
        result = forward(request)
        return result._replace(out=result.out * 1.05)

    monkeypatch.setattr(ATTENTION.reference, "forward", too_large)
    with pytest.raises(AssertionError, match="out is off"):
        run(CASES[name], "vanilla", torch.bfloat16, backward=False)
