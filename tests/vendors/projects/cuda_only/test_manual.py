"""The commands in docs/cuda-programs.md."""

import json
import re

from tests.support.programs import python
from tests.support.ranks import ROOT


def test_finding_a_fault(monkeypatch):
    page = (ROOT / "docs/cuda-programs.md").read_text(encoding="utf-8")
    variable, command, message = re.search(r"```sh\n(\w+)=1 python (.*)\n```\n\n```text\n([^`]*)```", page).groups()
    monkeypatch.chdir(ROOT)
    monkeypatch.delenv("FLASH_ATTN_COMPAT_INSTALL")
    monkeypatch.setenv(variable, "1")
    result = python(*command.split())
    assert message in result.stderr and "(Attention, layer 2)" in result.stderr


def test_the_benchmark_of_the_cost(monkeypatch):
    monkeypatch.delenv("FLASH_ATTN_COMPAT_INSTALL")
    result = python("-m", "flash_attn_compat", "bench", "redirect-cuda", "--quick", "--json")
    (record,) = json.loads(result.stdout)["comparisons"]
    assert [peer["difference"] for peer in record["peers"]] == [0]
