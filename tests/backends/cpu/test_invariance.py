"""A sequence's output, LSE and gradients have the same bits in any batch, and on any number of threads."""

import random
from itertools import accumulate

import pytest
import torch

import flash_attn_compat as fa

DTYPES = [torch.bfloat16, torch.bfloat16, torch.float32, torch.float16]


def random_options(rng, heads):
    """All but dropout, whose mask is drawn from a sequence's place in the batch."""
    options = {"causal": rng.random() < 0.5, "backend": "cpu"}
    extras = {
        "window_size": (rng.choice([37, 300, 900]), rng.choice([0, 50])),
        "softcap": 10.0,
        "alibi_slopes": torch.rand(heads) * 0.02,
        "s_aux": torch.randn(heads),
    }
    return options | {name: value for name, value in extras.items() if rng.random() < 0.25}


def assert_same_bits(got, want):
    for ours, theirs in zip(got, want, strict=True):
        assert theirs.isfinite().any()
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def train(function, q, k, v, dout, **options):
    """The output, the LSE with its tokens before its heads, and the gradients."""
    leaves = [x.clone().requires_grad_() for x in (q, k, v)]
    out, lse, _ = function(*leaves, return_attn_probs=True, **options)
    return out, lse.mT, *torch.autograd.grad(out, leaves, dout)


def random_sequence(seqlen_q, seqlen_k, heads, heads_k, head_dim, dtype):
    shapes = [(seqlen_q, heads), (seqlen_k, heads_k), (seqlen_k, heads_k), (seqlen_q, heads)]
    return [torch.randn(*shape, head_dim).to(dtype) for shape in shapes]


@pytest.mark.parametrize("lengths", [(530, 530), (60, 2300), (1100, 70), (300, 30), (2, 1700)], ids=str)
def test_training(lengths, instruction_set, threads):
    rng = random.Random(f"{lengths} {instruction_set}")
    dtype = rng.choice(DTYPES)
    heads_k, group, head_dim = rng.choice([1, 2]), rng.choice([1, 2, 3]), rng.choice([32, 40, 64])
    sizes, options = (heads_k * group, heads_k, head_dim, dtype), random_options(rng, heads_k * group)
    ours = random_sequence(*lengths, *sizes)
    ours[0][lengths[0] // 2] *= rng.choice([1, 30, 1000])  # large scores take other paths, and so may their neighbours
    threads(1)
    want = [x[0] for x in train(fa.flash_attn_func, *(x[None] for x in ours), **options)]

    threads(rng.choice([7, 9]))
    pair = [torch.stack([torch.randn_like(x), x]) for x in ours]
    assert_same_bits([x[1] for x in train(fa.flash_attn_func, *pair, **options)], want)

    threads(rng.choice([2, 3]))
    batch = [random_sequence(rng.randint(0, 200), rng.randint(0, 200), *sizes) for _ in range(3)]
    batch.insert(place := rng.randrange(4), ours)
    cu_q, cu_k = (torch.tensor([0, *accumulate(len(x[side]) for x in batch)], dtype=torch.int32) for side in (0, 1))
    options |= {"cu_seqlens_q": cu_q, "cu_seqlens_k": cu_k, "max_seqlen_q": 5000, "max_seqlen_k": 9000}
    packed = train(fa.flash_attn_varlen_func, *map(torch.cat, zip(*batch, strict=True)), **options)
    offsets = [cu_q, cu_q, cu_q, cu_k, cu_k]
    assert_same_bits([x[cu[place] : cu[place + 1]] for x, cu in zip(packed, offsets, strict=True)], want)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_window_that_starts_within_a_tile(dtype, instruction_set, threads):
    q, k, v = torch.randn(3, 1, 530, 2, 32).to(dtype)
    results = []
    for count in 1, 7:
        threads(count)
        results.append([fa.flash_attn_func(q, k, v, window_size=(300, 0), backend="cpu")])
    assert_same_bits(*results)


@pytest.mark.parametrize("form", ["block_mask", "block_indices"])
@pytest.mark.parametrize(("group", "block"), [(1, 8), (4, 48)])
def test_sparse_training(form, group, block, instruction_set, threads):
    tokens, blocks = 576, 576 // block
    ours = random_sequence(tokens, tokens, group, 1, 32, torch.bfloat16)
    selection = {
        "block_mask": torch.rand(1, 1, blocks, blocks) < 0.4,
        "block_indices": torch.randint(blocks, (1, tokens, 1, 2)),
    }[form]
    results = []
    for batch, count in (1, 1), (2, 9):
        threads(count)
        options = {form: selection.expand(batch, -1, -1, -1), "block_size": block, "causal": True, "backend": "cpu"}
        found = train(fa.flash_attn_func, *(x.expand(batch, -1, -1, -1) for x in ours), **options)
        results.append([x[-1] for x in found])
    assert_same_bits(*results)


@pytest.mark.parametrize("storage", ["", "int8", "int4", "fp8"])
def test_decoding(storage, instruction_set, threads):
    rng = random.Random(f"{storage} {instruction_set}")
    dtype = rng.choice(DTYPES)
    heads_k, group, head_dim = rng.choice([1, 3]), rng.choice([1, 4, 7]), rng.choice([32, 40])
    options = random_options(rng, heads_k * group) | {"num_splits": rng.choice([0, 1, 5]), "return_softmax_lse": True}
    page_size, width = rng.choice([(16, 260), (130, 32)])
    cache = {name: torch.randn(width, page_size, heads_k, head_dim).to(dtype) for name in "kv"}
    if storage:
        for name in "kv":
            cache[name], options[f"{name}_scale"] = fa.quantize_kv(
                cache[name], storage, rng.choice(["token", "channel"])
            )
    q = torch.randn(40, rng.choice([1, 1, 3]), heads_k * group, head_dim).to(dtype)
    q[:, 0, 0, 0] *= 300  # so that some rows refine their integer products
    table = torch.stack([torch.randperm(width) for _ in q]).int()
    lengths = torch.tensor([rng.randint(2100, 4100), *(rng.randint(0, 1500) for _ in q[1:])], dtype=torch.int32)

    def first_sequence(batch, count):
        threads(count)
        rows = torch.randperm(batch)
        results = fa.flash_attn_with_kvcache(
            q[rows], *cache.values(), cache_seqlens=lengths[rows], block_table=table[rows], **options
        )
        return [x[rows == 0] for x in results]

    want = first_sequence(1, 1)
    for batch, count in (1, 9), (8, 3), (40, 2):
        assert_same_bits(first_sequence(batch, count), want)


@pytest.mark.parametrize(
    ("dtype", "storage", "options"),
    [
        (torch.bfloat16, None, {}),
        (torch.float32, None, {"window_size": (700, 0), "alibi_slopes": torch.arange(24.0).view(6, 4) / 500}),
        (torch.float16, "int8", {"softcap": 5.0}),
    ],
    ids=str,
)
@pytest.mark.parametrize("queries", [1, 7])
def test_sequences_that_share_pages_have_the_bits_that_they_have_alone(queries, dtype, storage, options, threads):
    lengths, common = torch.tensor([1600, 1000, 300, 3300, 1000, 900]), [1600, 992, 288, 1024, 512, 0]
    table = torch.randperm(6 * 207).view(6, 207).int()
    for row, tokens in enumerate(common):
        table[row, : tokens // 16] = table[0, : tokens // 16]
    q, (k, v), scales = torch.randn(6, queries, 4, 32).to(dtype), torch.randn(2, 6 * 207, 16, 2, 32).to(dtype), {}
    if storage:
        (k, scales["k_scale"]), (v, scales["v_scale"]) = fa.quantize_kv(k, storage), fa.quantize_kv(v, storage)
    else:
        v[table[1, 62], 7, 0, 0] = torch.inf  # the last token of a sequence, which only its last query sees

    def attend(rows):
        own = {name: x[rows] if torch.is_tensor(x) else x for name, x in options.items()}
        layout = {"cache_seqlens": lengths[rows].int(), "block_table": table[rows]}
        return fa.flash_attn_with_kvcache(q[rows], k, v, **layout, **own, **scales, causal=True, backend="cpu")

    alone = torch.cat([attend([row]) for row in range(6)])
    assert not alone.isnan().any() and alone.isinf().sum() == (0 if storage else 2)
    for count in 1, 2, 7:
        threads(count)
        assert torch.equal(attend(slice(None)), alone)
