"""The log of the tests, and the report's Markdown."""

import json
import re
from collections import Counter, defaultdict

OUT_OF_TIME = "out of time"
CRASHED = 9  # the exit status of a process that can no longer use the GPU
_OUTCOMES = ("passed", "failed", "skipped", OUT_OF_TIME)
_MOST_FAILURES = 30


def read_log(path):
    """The last record of each test."""
    with open(path, encoding="utf-8") as log:
        return list({record["test"]: record for record in map(json.loads, log)}.values())


def block(text):
    return f"```\n{text.strip()}\n```"


def tally(records):
    """A row for each test and backend, and then the failures. A test's last parameter is its backend."""
    counts = defaultdict(Counter)
    for record in records:
        name, backend = re.fullmatch(r"test_(\w+)\[(?:.*-)?(\w+)\]", record["test"]).groups()
        counts[name.replace("_", " "), backend][record["outcome"]] += 1
    rows = [("Check", "Backend", *map(str.capitalize, _OUTCOMES)), ("---",) * (2 + len(_OUTCOMES))]
    rows += [(*key, *(str(found[outcome] or "") for outcome in _OUTCOMES)) for key, found in sorted(counts.items())]
    failures = [record for record in records if record["outcome"] == "failed"][:_MOST_FAILURES]
    lines = [f"- `{record['test']}`: {' '.join(record['message'].split())[:200]}" for record in failures]
    return "\n".join([*(f"| {' | '.join(row)} |" for row in rows), "", *lines]).strip()
