"""What the conformance suite asks of a backend."""

import random
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Case:
    layout: str = "dense"  # dense, varlen or cache
    lengths: tuple = ((70, 70), (70, 70))  # (queries, keys) of each sequence; keys count appended ones
    heads: tuple = (4, 2)
    head_dim: int = 64
    head_dim_v: int = 0
    causal: bool = False
    window: tuple = (-1, -1)
    scale: float | None = None
    softcap: float = 0.0
    alibi: str = ""  # head or batch
    sinks: bool = False
    dropout: float = 0.0
    magnitude: float = 1.0  # of the scores
    strides: str = ""  # heads_first, sliced or channel
    tail: int = 0  # NaN tokens past cu_seqlens[-1]
    page_size: int = 0
    batch_idx: bool = False
    leftpad: bool = False
    append: int = 0
    quantized: str = ""  # int8, int4 or fp8
    granularity: str = "token"  # tensor, head, channel, token or element
    sparse: str = ""  # indices or mask
    sparse_heads: str = "kv"  # q, kv or one
    block: tuple = (32, 32)
    topk: int = 3  # of block_indices
    attn_mask: str = ""  # the axes of bhqk along which it is not broadcast, or - for none
    attn_bias: str = ""
    pattern: str = ""  # of hidden keys in both of those: random, padding, documents or gap. A bias has none by default
    bias_dtype: str = ""  # if not q's
    expanded: bool = False  # both are views of the full shape
    key_ranges: str = ""  # random or spans
    tree: str = ""  # one for all sequences, or each its own
    num_splits: int = 0
    rotary: str = ""  # interleaved or halves, with append
    freed_pages: bool = False  # those that no query sees are -1 in the table
    deterministic: bool = False
    # Only FA3's signatures have these four, and they lack ALiBi, dropout, quantised caches and sparsity.
    chunk: int = 0
    qv: bool = False
    descales: bool = False
    unused_queries: int = 0  # NaN tokens after each packed sequence, which seqused_q leaves out
    seed: int = 0

    @property
    def fa3(self):
        return bool(self.chunk or self.qv or self.descales or self.unused_queries)

    @property
    def differentiable(self):
        return self.layout != "cache" and not (self.page_size or self.quantized or self.qv or self.descales)


def dense(seqlen_q, seqlen_k, **options):
    return Case(lengths=((seqlen_q, seqlen_k),) * 2, **options)


RAGGED = Case("varlen", ((33, 33), (1, 1), (150, 150), (64, 64)))
UNEVEN = Case("varlen", ((5, 90), (0, 7), (40, 13), (9, 0), (0, 0), (70, 140)), tail=5)
DECODE = Case("cache", ((1, 300), (1, 1), (1, 0), (1, 77)), heads=(8, 2))
CHUNKED = Case("cache", ((20, 150), (20, 20), (20, 97)), causal=True)

CASES = {
    "plain": Case(heads=(2, 2)),
    "gqa": Case(heads=(6, 2)),
    "mqa": Case(heads=(7, 1), causal=True),
    "causal": dense(200, 200, causal=True, head_dim=128),
    "causal-long": Case(lengths=((1100, 1100),), heads=(2, 1), head_dim=32, causal=True),
    "causal-fewer-queries": dense(37, 300, causal=True),
    "causal-more-queries": dense(150, 41, causal=True),
    "one-query": dense(1, 130, causal=True, heads=(9, 3)),
    "one-key": dense(20, 1),
    "no-queries": dense(0, 9),
    "no-keys": dense(9, 0, sinks=True),
    "no-batch": Case("varlen", (), tail=3),
    "window-causal": dense(300, 300, causal=True, window=(50, 7)),
    "window-two-sided": dense(130, 190, window=(20, 33)),
    "window-left": dense(90, 90, window=(11, -1)),
    "window-right": dense(90, 70, window=(-1, 5)),
    "window-diagonal": dense(40, 40, window=(0, 0)),
    "window-few-keys-left": dense(6, 2, window=(1, -1)),
    "window-few-keys-right": dense(6, 2, window=(-1, 2)),
    "window-one-query": dense(1, 200, window=(30, 0)),
    "scale": Case(scale=0.3),
    "scale-negative": Case(scale=-0.2, causal=True),
    "scale-zero": Case(scale=0.0, causal=True),
    "softcap": Case(softcap=3.0, magnitude=4, causal=True),
    "softcap-wide": Case(softcap=1000.0),
    "alibi": Case(alibi="head"),
    "alibi-causal": dense(50, 120, alibi="batch", causal=True),
    "alibi-window": dense(120, 50, alibi="head", window=(20, 3), softcap=10.0),
    "sinks": Case(sinks=True, causal=True),
    "sinks-empty-rows": dense(60, 20, sinks=True, causal=True),
    "dropout": dense(70, 150, dropout=0.3, causal=True),
    "large-scores": dense(70, 300, magnitude=200),
    **{f"head-dim-{n}": Case(head_dim=n, causal=True) for n in (1, 7, 40, 80, 96, 111, 256, 320)},
    "head-dim-v-smaller": Case(head_dim=192, head_dim_v=128, causal=True),
    "head-dim-v-larger": Case(head_dim=24, head_dim_v=72),
    **{f"strides-{name}": Case(strides=name, causal=True) for name in ("heads_first", "sliced", "channel")},
    "varlen": RAGGED,
    "varlen-causal": replace(RAGGED, causal=True, tail=9),
    "varlen-window": replace(RAGGED, window=(16, 16)),
    "varlen-alibi": replace(RAGGED, alibi="batch", causal=True),
    "varlen-uneven": UNEVEN,
    "varlen-uneven-causal": replace(UNEVEN, causal=True),
    "varlen-uneven-window": replace(UNEVEN, window=(8, 2)),
    "varlen-uneven-sinks": replace(UNEVEN, causal=True, sinks=True),
    "varlen-everything": replace(UNEVEN, causal=True, window=(30, 0), softcap=5.0, alibi="batch", sinks=True),
    "varlen-dropout": replace(UNEVEN, dropout=0.2),
    **{f"varlen-pages-{n}": replace(UNEVEN, page_size=n, causal=True) for n in (1, 16, 48, 256)},
    "decode": DECODE,
    "decode-append": replace(DECODE, lengths=((1, 300), (1, 1), (1, 77)), append=1),
    "decode-window": replace(DECODE, window=(40, 0)),
    "decode-features": replace(DECODE, softcap=4.0, alibi="batch", sinks=True, causal=True),
    "decode-rows": replace(DECODE, batch_idx=True),
    "decode-leftpad": replace(DECODE, leftpad=True, alibi="head"),
    "decode-split": replace(DECODE, lengths=((1, 3000),), heads=(4, 1), sinks=True),
    "decode-num-splits": replace(DECODE, num_splits=3),
    **{f"decode-group-{n}": replace(DECODE, heads=(2 * n, 2), head_dim=80) for n in (1, 3, 7, 16)},
    **{f"decode-pages-{n}": replace(DECODE, page_size=n, head_dim=128) for n in (5, 16, 128, 256)},
    "speculative": replace(CHUNKED, lengths=((3, 150), (3, 3)), append=3, page_size=256),
    "chunked-prefill": replace(CHUNKED, append=20),
    "chunked-prefill-pages": replace(CHUNKED, append=20, page_size=128),
    "chunked-prefill-leftpad": replace(CHUNKED, append=9, leftpad=True, batch_idx=True, window=(25, 0)),
    "decode-rotary": replace(DECODE, lengths=((1, 300), (1, 1), (1, 77)), append=1, rotary="interleaved"),
    "chunked-prefill-rotary": replace(CHUNKED, append=20, rotary="halves", page_size=256),
    "decode-freed-pages": replace(DECODE, window=(15, 0), page_size=16, freed_pages=True),
    "decode-freed-large-pages": replace(DECODE, window=(40, 0), page_size=256, freed_pages=True),
    "varlen-freed-pages": replace(UNEVEN, causal=True, window=(20, 0), page_size=5, freed_pages=True),
    "deterministic": dense(150, 150, causal=True, deterministic=True),
    "chunk": dense(90, 130, chunk=48),
    "chunk-window": dense(130, 90, chunk=32, causal=True, window=(20, 0)),
    "decode-chunk": replace(DECODE, chunk=64, causal=True, page_size=16, freed_pages=True),
    "qv": dense(20, 90, qv=True, heads=(4, 1), head_dim_v=256, causal=True),
    "decode-qv": replace(DECODE, qv=True, heads=(16, 1), head_dim_v=512, page_size=128),
    "descales": dense(50, 90, descales=True, softcap=8.0),
    "decode-descales": replace(DECODE, descales=True, page_size=16, sinks=True),
    "varlen-unused-queries": replace(UNEVEN, unused_queries=3, causal=True, sinks=True),
    **{
        f"decode-{kind}-{grain}{'-pages' * bool(pages)}": replace(
            DECODE, quantized=kind, granularity=grain, page_size=pages
        )
        for kind in ("int8", "int4", "fp8")
        for grain in ("tensor", "head", "channel", "token")
        for pages in (0, 128)
    },
    **{f"prefill-{kind}": replace(CHUNKED, quantized=kind, page_size=16) for kind in ("int8", "int4", "fp8")},
    "varlen-int8-element": replace(UNEVEN, quantized="int8", granularity="element"),
    **{
        f"{form}-{name}": replace(case, sparse=form)
        for form in ("indices", "mask")
        for name, case in {
            "plain": dense(100, 200),
            "causal": dense(150, 150, causal=True, heads=(2, 2), block=(64, 64)),
            "large-blocks": dense(260, 300, causal=True, heads=(2, 1), head_dim=128, block=(128, 128)),
            "large-blocks-full": dense(200, 300, heads=(2, 1), head_dim=128, block=(128, 128)),
            "more-queries": dense(150, 75, causal=True, heads=(3, 1), head_dim=96),
            "window": dense(130, 170, window=(60, 20), sparse_heads="one"),
            "wide-group": dense(40, 200, heads=(16, 1), causal=True, sparse_heads="q"),
            "head-dim-256": dense(40, 100, heads=(2, 1), head_dim=256),
            "odd-blocks": dense(50, 90, block=(7, 13), sparse_heads="q"),
            "large-scores": dense(60, 200, magnitude=200),
            "features": dense(90, 120, softcap=5.0, alibi="head", sinks=True, dropout=0.1),
            "varlen": replace(UNEVEN, causal=True),
            "varlen-full": replace(RAGGED, block=(64, 64)),
            "pages": replace(DECODE, page_size=24),
            "varlen-pages": replace(UNEVEN, page_size=16, causal=True, quantized="int8"),
        }.items()
    },
}


def random_case(seed):
    rng = random.Random(seed)

    def sometimes(chance, value, otherwise):
        return value if rng.random() < chance else otherwise

    def length():
        return rng.choice([rng.randint(0, 4), rng.randint(1, 70), rng.randint(1, 330)])

    layout, batch = rng.choice(["dense", "varlen", "cache"]), rng.randint(1, 3)
    lengths = [(length(), length()) for _ in range(batch)]
    if layout == "dense":
        lengths = lengths[:1] * batch
    elif layout == "cache":
        seqlen_q = sometimes(0.7, rng.randint(1, 3), lengths[0][0])
        lengths = [(seqlen_q, keys) for _, keys in lengths]
    heads_k = rng.randint(1, 3)
    quantized = sometimes(0.4 if layout == "cache" else 0.1, rng.choice(["int8", "int4", "fp8"]), "")
    sizes = [8, 16, 32, 40, 64, 64, 80, 128, 128] + ([] if quantized == "int4" else [3, 21, 59])
    case = Case(
        layout,
        tuple(lengths),
        heads=(heads_k * rng.choice([1, 1, 2, 3, 4, 7]), heads_k),
        head_dim=rng.choice(sizes),
        head_dim_v=sometimes(0.15, rng.choice(sizes), 0),
        causal=rng.random() < 0.5,
        window=sometimes(0.35, tuple(rng.choice([-1, 0, rng.randint(1, 150)]) for _ in "lr"), (-1, -1)),
        scale=sometimes(0.2, rng.uniform(0.02, 0.2), None),
        softcap=sometimes(0.15, rng.uniform(1, 30), 0.0),
        alibi=sometimes(0.15, rng.choice(["head", "batch"]), ""),
        sinks=rng.random() < 0.15,
        strides=sometimes(0.4, rng.choice(["heads_first", "sliced", "channel"]), ""),
        tail=sometimes(0.3 * (layout == "varlen"), rng.randint(1, 9), 0),
        page_size=sometimes(0.4 * (layout != "dense"), rng.choice([1, 7, 16, 128, 256]), 0),
        quantized=quantized,
        granularity=rng.choice(["tensor", "head", "channel", "token", "element"]),
        sparse=sometimes(0.25, rng.choice(["indices", "mask"]), ""),
        sparse_heads=rng.choice(["q", "kv", "one"]),
        block=rng.choice([(32, 32), (64, 64), (128, 128), (16, 48), (5, 3), (200, 300)]),
        seed=seed,
    )
    if layout != "cache":
        case = replace(case, dropout=sometimes(0.15 * case.differentiable, 0.25, 0.0))
    else:
        case = replace(
            case,
            batch_idx=rng.random() < 0.3,
            leftpad=rng.random() < 0.3,
            append=sometimes(0.5 * (not quantized), min(3, *(keys for _, keys in lengths)), 0),
            num_splits=rng.choice([0, 0, 1, 4]),
        )
    case = replace(case, freed_pages=bool(case.page_size) and rng.random() < 0.5)
    if case.alibi or case.dropout or quantized or case.sparse or (layout == "varlen" and case.page_size):
        return case
    qv = rng.random() < 0.1
    return replace(
        case,
        chunk=sometimes(0.15, rng.randint(1, 100), 0),
        qv=qv,
        descales=not qv and rng.random() < 0.1,
        unused_queries=sometimes(0.2 * (layout == "varlen"), 2, 0),
    )
