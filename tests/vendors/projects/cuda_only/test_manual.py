"""The manual's example of debugging gives the message that the manual shows."""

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
