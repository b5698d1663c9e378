"""The cases with attn_mask, attn_bias, key_ranges and tree_mask, and those that select single tokens."""

import random
from dataclasses import replace
from itertools import compress, product

from .cases import CHUNKED, DECODE, RAGGED, UNEVEN, Case, dense, random_case

AXES = ["".join(compress("bhqk", kept)) or "-" for kept in product([0, 1], repeat=4)]  # every broadcast
PATTERNS = ["random", "padding", "documents", "gap"]
ALL_FOUR = {"attn_mask": "bqk", "attn_bias": "hqk", "key_ranges": "spans", "tree": "each"}

MASK_CASES = {
    **{f"attn-mask-{axes}": dense(45, 70, attn_mask=axes, seed=1) for axes in AXES},
    **{f"attn-bias-{axes}": dense(45, 70, attn_bias=axes, sinks="k" not in axes) for axes in AXES},
    **{
        f"{form.replace('_', '-')}-{name}": replace(case, **{form: axes})
        for form in ("attn_mask", "attn_bias")
        for name, (axes, case) in {
            "padding": ("bk", dense(40, 600, pattern="padding")),
            "documents": ("qk", dense(300, 300, heads=(2, 1), head_dim=32, pattern="documents")),
            "gap": ("hk", dense(40, 700, heads=(4, 2), head_dim=32, pattern="gap")),
            "prefix": ("qk", dense(70, 600, heads=(2, 1), head_dim=32, pattern="gap", causal=True)),
            "empty-rows": ("bhqk", dense(70, 70, pattern="random", causal=True)),
            "expanded": ("bk", dense(50, 90, expanded=True)),
            "transposed": ("hqk", dense(50, 90, strides="channel")),
            "features": ("hqk", dense(90, 120, softcap=5.0, alibi="head", sinks=True, window=(60, 20))),
            "dropout": ("qk", dense(70, 150, dropout=0.3)),
            "large-scores": ("qk", dense(60, 200, magnitude=200)),
            "varlen": ("bhqk", replace(UNEVEN, causal=True)),
            "varlen-shared": ("hqk", RAGGED),
            "varlen-pages": ("bqk", replace(UNEVEN, page_size=16)),
            "decode": ("bhk", DECODE),
            "decode-padding": ("bk", replace(DECODE, pattern="padding", page_size=16)),
            "decode-leftpad": ("hk", replace(DECODE, leftpad=True, batch_idx=True)),
            "decode-split": ("k", replace(DECODE, lengths=((1, 3000),), heads=(4, 1), pattern="gap")),
            "decode-int8": ("bk", replace(DECODE, quantized="int8")),
            "qv": ("hqk", dense(20, 90, qv=True, heads=(4, 1), chunk=48)),
            "chunked-prefill": ("bqk", replace(CHUNKED, append=20)),
            "blocks": ("hqk", dense(100, 200, sparse="mask")),
            "tokens": ("hqk", dense(30, 200, sparse="indices", block=(1, 1), topk=60)),
        }.items()
    },
    **{f"attn-bias-{name}": Case(attn_bias="hqk", bias_dtype=name) for name in ("float32", "bfloat16", "float64")},
    "attn-bias-beside-key-mask": Case(attn_bias="hqk", attn_mask="bk"),
    "key-ranges": dense(100, 300, key_ranges="random"),
    "key-ranges-spans": dense(300, 300, key_ranges="spans", heads=(2, 1), seed=1),
    "key-ranges-window": dense(130, 190, key_ranges="random", window=(50, 33), alibi="head", sinks=True),
    "key-ranges-blocks": dense(100, 200, key_ranges="spans", sparse="indices"),
    "key-ranges-varlen": replace(UNEVEN, key_ranges="random"),
    "key-ranges-decode": replace(DECODE, key_ranges="random", leftpad=True),
    "key-ranges-pages": replace(CHUNKED, key_ranges="spans", causal=False, page_size=16, append=20),
    "tree": dense(31, 270, tree="each"),
    "tree-more-queries": dense(50, 20, tree="one"),
    "tree-varlen": replace(UNEVEN, tree="each", softcap=5.0),
    "tree-append": replace(CHUNKED, tree="one", causal=False, append=20, page_size=16),
    "tree-decode": replace(DECODE, lengths=((4, 258), (4, 4), (4, 1100)), tree="each", causal=True, leftpad=True),
    **{
        f"tokens-{name}": replace(case, sparse="indices", block=(1, size), topk=topk)
        for name, (size, topk, case) in {
            "causal": (1, 400, dense(40, 700, heads=(16, 1), head_dim=32, causal=True)),
            "small-blocks": (4, 20, dense(60, 150, window=(70, 9))),
            "features": (1, 50, dense(30, 120, softcap=5.0, alibi="head", sinks=True, dropout=0.1)),
            "latent": (1, 300, dense(5, 600, heads=(64, 1), head_dim=72, head_dim_v=64, causal=True)),
            "varlen": (1, 30, replace(UNEVEN, causal=True, sparse_heads="one")),
            "pages": (1, 200, replace(DECODE, page_size=16, leftpad=True, quantized="fp8")),
        }.items()
    },
    "all-masks": dense(70, 150, **ALL_FOUR),
    "all-masks-varlen": replace(UNEVEN, **ALL_FOUR),
    "all-masks-cache": replace(CHUNKED, **ALL_FOUR),
}


def tile_edge_cases():
    """Lengths from two below each size of a vector, a block of rows or a tile to one above it."""
    lengths = [size + offset for size in (16, 32, 48, 64, 96, 128, 256, 512) for offset in (-2, -1, 0, 1)]
    forms = [{"attn_mask": "qk"}, {"attn_bias": "hqk"}, {"key_ranges": "random"}, {"tree": "one"}]
    for (number, length), form in product(enumerate(lengths), forms):
        queries = [length, 2, lengths[-1 - number]][(number + forms.index(form)) % 3]
        yield Case(lengths=((queries, length),), heads=(1, 1), head_dim=32, seed=number, **form)


def random_masked_case(seed):
    """random_case(seed), with at least one of the four."""
    rng, case = random.Random(f"masks {seed}"), random_case(seed)
    forms = {
        "attn_mask": rng.choice([*AXES, "qk", "bk", "bhqk"]),
        "attn_bias": rng.choice([*AXES, "hqk", "hk", "bhqk"]),
        "key_ranges": rng.choice(["random", "spans"]),
        "tree": rng.choice(["each", "one"]),
    }
    return replace(
        case,
        **{name: forms[name] for name in rng.sample(list(forms), rng.choice([1, 1, 2, 4]))},
        pattern=rng.choice(["", *PATTERNS]),
        bias_dtype=rng.choice(["", "", "float32"]),
        expanded=rng.random() < 0.15,
        topk=rng.choice([3, 40]),
    )
