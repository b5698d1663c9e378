"""vLLM's engine inside this process, on the loopback address, reporting to nobody. Import this before vLLM."""

import os
from contextlib import contextmanager
from unittest import mock

os.environ.update(
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    FLASH_ATTN_COMPAT_VLLM="1",
)

from vllm import LLM
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins
from vllm.v1.attention.selector import _cached_get_attn_backend

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

registry._run_in_subprocess = lambda inspect: inspect()  # a new Python for each architecture would take 10 s
load_general_plugins()


def start(model, plugin, **options):
    _cached_get_attn_backend.cache_clear()
    with mock.patch.dict(vars(current_platform)) as patched:
        if not plugin:
            del patched["get_attn_backend_cls"]
        llm = LLM(str(model), **options)
    assert is_ours(llm) == plugin
    return llm


def is_ours(llm):
    layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()
    (answer,) = {any(kind.__module__.startswith("flash_attn_compat") for kind in type(x.impl).mro()) for x in layers}
    return answer


@contextmanager
def engine(model, plugin, **options):
    """A small one, in fp32."""
    small = {
        "dtype": "float32", "enforce_eager": True, "skip_tokenizer_init": True, "max_model_len": 448,
        "kv_cache_memory_bytes": 2**26, "block_size": 32,
    }  # fmt: skip
    llm = start(model, plugin, **small | options)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        cleanup_dist_env_and_memory()
