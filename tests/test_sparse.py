"""flash_attn_compat.sparse, and the example that uses it."""

import runpy
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import flash_attn_compat as fa
from flash_attn_compat import sparse
from flash_attn_compat.sparse import local_global_mask, topk_block_indices


def inputs(seqlen_q, seqlen_k, batch=2):
    torch.manual_seed(0)
    return torch.randn(batch, seqlen_q, 6, 8).double(), torch.randn(batch, seqlen_k, 2, 8).double()


def as_sets(indices):
    return [set(row) - {-1} for row in indices.flatten(0, -2).tolist()]


def by_definition(q, k, topk, size, causal, local_blocks, global_blocks):
    for queries, keys in zip(q, k, strict=True):
        for i, query in enumerate(queries):
            own = (i + len(keys) - len(queries)) // size
            for head in range(2):
                mean = query[3 * head : 3 * head + 3].mean(0)
                scores = {n: float(block.mean(0) @ mean) for n, block in enumerate(keys[:, head].split(size))}
                always = [n for n in scores if n < global_blocks or own - local_blocks < n <= own]
                always = [n for n in always if n <= own or not causal]
                rest = [n for n in scores if n not in always and (n < own or not causal)]
                yield set((always + sorted(rest, key=scores.get, reverse=True))[:topk])


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("lengths", [(30, 30), (7, 45), (25, 10)])
@pytest.mark.parametrize("forced", [(1, 0), (0, 0), (2, 1), (0, 2)])
def test_topk_follows_its_definition(causal, lengths, forced, monkeypatch):
    monkeypatch.setattr(sparse, "_CHUNK_SCORES", 1000)
    q, k = inputs(*lengths)
    indices = topk_block_indices(q, k, 4, 4, causal=causal, local_blocks=forced[0], global_blocks=forced[1])
    assert indices.dtype == torch.int32 and indices.shape == (2, lengths[0], 2, 4)
    assert as_sets(indices) == list(by_definition(q, k, 4, 4, causal, *forced))


@pytest.mark.parametrize("local_blocks", [0, 1])
def test_a_causal_choice_ignores_later_keys(local_blocks):
    q, k = inputs(40, 40)
    before = topk_block_indices(q, k, 2, 8, causal=True, local_blocks=local_blocks)
    k[:, 27:] = 100 * torch.randn_like(k[:, 27:])
    after = topk_block_indices(q, k, 2, 8, causal=True, local_blocks=local_blocks)
    assert as_sets(before[:, :27]) == as_sets(after[:, :27])


def test_packed_sequences_choose_alone():
    q, k = (x[0] for x in inputs(33, 70, batch=1))
    cu_q, cu_k = torch.tensor([0, 9, 9, 12, 30]), torch.tensor([0, 40, 45, 45, 66])
    indices = topk_block_indices(q, k, 3, 4, causal=True, cu_seqlens_q=cu_q, cu_seqlens_k=cu_k)
    assert torch.equal(indices[:9], topk_block_indices(q[None, :9], k[None, :40], 3, 4, causal=True)[0])
    assert torch.equal(indices[12:30], topk_block_indices(q[None, 12:30], k[None, 45:66], 3, 4, causal=True)[0])
    assert (indices[9:12] == -1).all() and (indices[30:] == -1).all()


def test_choosing_every_block_is_dense_attention():
    q, k = inputs(30, 30)
    indices = topk_block_indices(q, k, 9, 4, causal=True)
    out = fa.flash_attn_func(q, k, k, causal=True, block_indices=indices, block_size=4)
    torch.testing.assert_close(out, fa.flash_attn_func(q, k, k, causal=True))


def test_memory_is_linear_in_the_tokens():
    class Largest(TorchDispatchMode):
        numel = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            self.numel = max(self.numel, result.numel() if torch.is_tensor(result) else 0)
            return result

    q = torch.empty(1, 2**15, 1, 8, device="meta")
    with Largest() as largest:
        topk_block_indices(q, q, 4, 32, causal=True)
    assert largest.numel <= 2**22  # all the scores would be 2**25


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("lengths", [(32, 32), (30, 30), (7, 45), (25, 10), (0, 5)])
@pytest.mark.parametrize("counts", [(1, 1), (3, 0), (0, 2)])
def test_the_mask_keeps_the_tiles_that_some_query_needs(causal, lengths, counts):
    (seqlen_q, seqlen_k), (local, first) = lengths, counts
    want = torch.zeros(1, 1, -(-seqlen_q // 4), -(-seqlen_k // 4), dtype=torch.bool)
    for i in range(seqlen_q):
        own = (i + seqlen_k - seqlen_q) // 4
        for n in range(want.shape[-1]):
            kept = abs(n - own) < local or n < first
            want[..., i // 4, n] |= kept and n <= own if causal else kept or 0 <= own < first
    assert torch.equal(local_global_mask(*lengths, 4, local_blocks=local, global_blocks=first, causal=causal), want)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"topk": 0}, ValueError, "topk is 0"),
        ({"block_size": 2.5}, ValueError, "block_size is 2.5"),
        ({"local_blocks": 2, "global_blocks": 1}, ValueError, "topk is 2; it must cover"),
        ({"q": [1.0]}, TypeError, "q is of type list"),
        ({"k": torch.zeros(2, 9, 2, 8, dtype=torch.int8)}, TypeError, "k has dtype"),
        ({"k": torch.zeros(2, 9, 4, 8)}, ValueError, "k has 4 heads"),
        ({"k": torch.zeros(1, 9, 2, 8)}, ValueError, "k has shape"),
        ({"cu_seqlens_q": torch.tensor([0, 9])}, ValueError, "q has shape"),
        (
            {"q": torch.zeros(9, 2, 8), "k": torch.zeros(9, 2, 8), "cu_seqlens_q": torch.tensor([0, 9])},
            TypeError,
            "cu_seqlens_k",
        ),
    ],
)
def test_bad_input_to_topk(change, error, message):
    q, k = inputs(9, 9)
    with pytest.raises(error, match=message):
        topk_block_indices(**{"q": q, "k": k, "topk": 2, "block_size": 4} | change)


def test_bad_input_to_the_mask():
    with pytest.raises(ValueError, match="local_blocks is -1"):
        local_global_mask(8, 8, 4, local_blocks=-1)


def test_the_example(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["sparse.py", "--tokens=500", "--heads=2", "--block-size=32", "--topk=4"])
    runpy.run_path(str(Path(__file__).parents[1] / "examples" / "sparse.py"), run_name="__main__")
    printed = capsys.readouterr().out
    topk_error, mask_error = (float(part.split("%")[0]) for part in printed.split("error ")[1:])
    assert topk_error < mask_error and printed.count("speed-up") == 2 and "█" in printed


def test_topk_takes_offsets_that_start_above_zero():
    (q, k), offsets = torch.randn(2, 30, 1, 8), torch.tensor([5, 30])
    chosen = topk_block_indices(q, k, 2, 4, cu_seqlens_q=offsets, cu_seqlens_k=offsets)
    assert (chosen[:5] == -1).all() and torch.equal(chosen[5:], topk_block_indices(q[None, 5:], k[None, 5:], 2, 4)[0])
