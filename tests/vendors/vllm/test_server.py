"""The real `vllm serve`, started as the manual says."""

import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import psutil
from vllm import SamplingParams

from tests.vendors.vllm.engines import SMOLLM, engine

STORY = "The lighthouse keeper counted the ships that passed, and wrote their names in a book. "
PROMPTS = ["Once upon a time", "def fibonacci(n):", STORY * 3, STORY * 9 + "One night", STORY * 16, "1, 1, 2, 3, 5,"]
TOKENS = 12
fetch = build_opener(ProxyHandler({})).open


@contextmanager
def server(log):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "flash_attn_compat", "run", "--vllm", Path(sys.executable).with_name("vllm")]
    command += f"serve {SMOLLM} --host 127.0.0.1 --port {port} --dtype float32 --enforce-eager".split()
    command += (
        f"--max-model-len 448 --max-num-batched-tokens 160 --max-num-seqs 4 --kv-cache-memory-bytes {2**27}".split()
    )
    ours = "FLASH_ATTN_COMPAT_VLLM", "VLLM_ENABLE_V1_MULTIPROCESSING"
    environment = {name: value for name, value in os.environ.items() if name not in ours}
    with log.open("w") as file:
        process = psutil.Popen(command, env=environment, stdout=file, stderr=subprocess.STDOUT)
    try:
        deadline = time.monotonic() + 600
        while "Application startup complete" not in log.read_text():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.5)
        yield f"http://127.0.0.1:{port}"
    finally:
        with suppress(psutil.NoSuchProcess):
            family = [process, *process.children(recursive=True)]
            process.terminate()
            for survivor in psutil.wait_procs(family, timeout=30)[1]:
                survivor.kill()


def complete(address, prompt):
    body = {"prompt": prompt, "temperature": 0, "max_tokens": TOKENS, "return_token_ids": True}
    request = Request(f"{address}/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"})
    with fetch(request, timeout=300) as response:
        return json.load(response)["choices"][0]["token_ids"]


def test_concurrent_requests_get_the_tokens_of_vllms_own_kernel(tmp_path):
    log = tmp_path / "server.log"
    with server(log) as address, ThreadPoolExecutor(len(PROMPTS)) as pool:
        served = list(pool.map(complete, [address] * len(PROMPTS), PROMPTS))
    assert "flash_attn_compat: serving attention" in log.read_text()
    with engine(SMOLLM, False, skip_tokenizer_init=False) as llm:
        results = llm.generate(PROMPTS, SamplingParams(temperature=0, max_tokens=TOKENS), use_tqdm=False)
    assert served == [list(result.outputs[0].token_ids) for result in results]
