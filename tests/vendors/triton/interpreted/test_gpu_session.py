"""The ways in which `make test-gpu` can fail, which its rehearsal does not meet."""

import sys
import time

from tests.vendors.gpu import session


def record(outcome, message=""):
    return {"test": "test_full_card[pages-16-flash_attn]", "outcome": outcome, "message": message}


def test_a_hanging_process_is_stopped_and_fails_the_run():
    status, output = session.execute([sys.executable, "-c", "import time; time.sleep(600)"], time.time())
    passed, text = session.summary([(status, output, [record("passed")])])
    assert not passed and "time limit" in text


def test_what_ran_out_of_time_is_no_pass():
    assert session.summary([(0, "", [record("passed"), record("skipped")])])[0]
    assert not session.summary([(0, "", [record("passed"), record("out of time")])])[0]


def test_a_crash_fails_one_test_and_the_rest_still_run(tmp_path):
    tests = tmp_path / "test_crash.py"
    tests.write_text(
        "import os, pytest\n"
        "@pytest.mark.parametrize('step', 'abc')\n"
        "def test_step(step):\n"
        "    step != 'b' or os.kill(os.getpid(), 9)\n"
    )
    run = session.run_tests(tests, time.time(), 600, PYTEST_PLUGINS="tests.vendors.gpu.conftest")
    assert [record["outcome"] for record in run[2]] == ["passed", "failed", "passed"]
    assert not session.summary([run])[0]


def test_failures_and_crashes_are_reported():
    failing = 1, "", [record("passed"), record("failed", "out is\noff by 1"), record("out of time")]
    passed, text = session.summary([failing, (1, "========= RACECHECK SUMMARY: 1 hazard", [])])
    assert not passed and "| full card | flash_attn | 1 | 1 |  | 1 |" in text
    assert "out is off by 1" in text and "RACECHECK SUMMARY" in text
