"""The few models that keep part of their attention's meaning out of both the mask and the call."""

import copy
from collections.abc import Callable
from functools import partial, wraps
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .attention import attention
from .deferred import additive
from .names import SERVED, is_served

# These read the name themselves, and then leave out the padding, the prefix or the window.
_AS_EAGER = {
    "SiglipTextTransformer": "forward",
    "Siglip2TextTransformer": "forward",
    "MiniMaxM3VLIndexer": "forward",
    "SEWEncoder": "forward",
    "PaliGemmaModel": "_update_causal_mask",
    "MoshiModel": "_update_causal_mask",
    "MoshiDepthDecoder": "_update_causal_mask",
    "KyutaiSpeechToTextModel": "_update_causal_mask",
}


def correct(module: ModuleType) -> None:
    names = vars(module)
    for name in _AS_EAGER.keys() & names.keys():
        if method := vars(names[name]).get(_AS_EAGER[name]):
            setattr(names[name], _AS_EAGER[name], _as_eager(method))
    if layer := names.get("GPTNeoFlashAttention2"):
        layer.forward, layer._attn = names["GPTNeoSelfAttention"].forward, _gpt_neo
    if functions := names.get("MODERNBERT_ATTENTION_FUNCTION"):  # which would round fp32 to bf16
        functions["flash_attention_2"] = partial(functions["flash_attention_2"], target_dtype=torch.float32)
        for model in module.ModernBertModel, module.ModernBertForMaskedLM:
            model.forward = _refusing_positions(model.forward)
    if "MoshiFlashAttention2" in names or "KyutaiSpeechToTextFlashAttention2" in names:  # in fp32 they read its dtype
        (names.get("MoshiLinear") or names["KyutaiSpeechToTextLinear"]).weight = property(lambda x: x.linear.weight)


def add_attention_classes(module: ModuleType) -> None:
    """Some models look their attention's class up by its name."""
    for name, classes in list(vars(module).items()):
        if name.endswith("ATTENTION_CLASSES") and (missing := SERVED - classes.keys()):
            if "flash_attention_2" not in classes and "sdpa" in classes:
                kind = classes["sdpa"]
                forward = _SdpaIsOurs.around(kind.forward)
                kind = type(f"{kind.__name__}Compat", (kind,), {"forward": forward, "__module__": module.__name__})
                setattr(module, kind.__name__, classes.setdefault("flash_attention_2", kind))  # for pickle
            classes |= dict.fromkeys(missing, classes.get("flash_attention_2", classes["eager"]))


class _SdpaIsOurs(torch.overrides.TorchFunctionMode):
    """For the towers of SAM's kind, which call PyTorch's function with a bias."""

    @classmethod
    def around(cls, forward: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(forward)
        def run(*args: Any, **kwargs: Any) -> Any:
            with cls():
                return forward(*args, **kwargs)

        return run

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_sdpa if func is torch.nn.functional.scaled_dot_product_attention else func)(*args, **kwargs or {})


def _sdpa(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None) -> Tensor:
    return attention(None, query, key, value, attn_mask, is_causal=False)[0].transpose(1, 2).contiguous()


def _as_eager(method: Callable[..., Any]) -> Callable[..., Any]:
    """The layers within keep the true config."""

    @wraps(method)
    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_served(self.config):
            self = copy.copy(self)
            self.config = copy.copy(self.config)
            vars(self.config).update({name: copy.copy(getattr(self.config, name)) for name in self.config.sub_configs})
            self.config._attn_implementation = "eager"
        return method(self, *args, **kwargs)

    return run


def _gpt_neo(self: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any = None, head_mask: Any = None) -> Any:
    """It keeps its window in a buffer that only its eager attention reads."""
    queries, keys = query.shape[2], key.shape[2]
    bias = None
    if keys > self.config.window_size:
        bias = additive(self.bias[:, :, keys - queries : keys, :keys], query.dtype)
    out, _ = attention(self, query, key, value, mask, self.attn_dropout.p, 1.0, position_bias=bias, head_mask=head_mask)
    return out.transpose(1, 2), None


def _refusing_positions(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Its flash attention counts the positions itself."""

    @wraps(forward)
    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        positions, mask = kwargs.get("position_ids"), kwargs.get("attention_mask")
        if is_served(self.config) and positions is not None and positions.dim() == 2:
            jumps = positions.diff() != 1
            if (jumps if mask is None else jumps * mask[:, 1:] * mask[:, :-1]).any():
                raise NotImplementedError('this ModernBERT would ignore position_ids; use attn_implementation="sdpa"')
        return forward(self, *args, **kwargs)

    return run
