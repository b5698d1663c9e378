"""Block-sparse against dense causal attention on long input: the speed-up, the error, and the blocks kept.

The input is synthetic. Each run of tokens has a topic, and a query looks for keys of its own topic, so that, as in a
trained model, most of its attention falls on a few blocks. A top-k choice can find them; a fixed pattern cannot.
"""

import argparse
import time

import torch
from torch.nn.functional import adaptive_avg_pool2d

from flash_attn_compat import explain, flash_attn_func
from flash_attn_compat.sparse import local_global_mask, topk_block_indices

HEAD_DIM = 128
SHADES = " ░▒▓█"


def make_input(args):
    torch.manual_seed(0)
    blocks = -(-args.tokens // args.block_size)
    # Topics take turns at random, and each fills about half as many blocks as a query may keep.
    count = max(1, 2 * blocks // args.topk)
    topic = (torch.randperm(blocks) % count).repeat_interleave(args.block_size)[: args.tokens]
    signal = torch.randn(count, HEAD_DIM)[topic, None]
    q = signal + torch.randn(1, args.tokens, args.heads, HEAD_DIM)
    k = signal + torch.randn(1, args.tokens, 1, HEAD_DIM)
    return [x.to(args.device, torch.bfloat16) for x in (q, k, torch.randn_like(k))]


def timed(fn):
    """The result, and the best time of three: the first call may compile a kernel."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        result = fn()
        result.flatten()[0].item()  # waits for the device
        times.append(time.perf_counter() - start)
    return result, min(times)


def draw(kept, size=24):
    """kept is (queries, key blocks). The darker a cell, the more of it is kept."""
    shares = adaptive_avg_pool2d(kept[None].float().cpu(), min(size, kept.shape[1]))[0]
    for row in (shares * (len(SHADES) - 1)).ceil().int().tolist():
        print(f"  |{''.join(2 * SHADES[shade] for shade in row)}|")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--heads", type=int, default=16, help="query heads; they share one KV head")
    parser.add_argument("--block-size", type=int, default=64)
    parser.add_argument("--topk", type=int, default=16, help="blocks that each query keeps")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    if min(args.tokens, args.heads, args.block_size, args.topk - 1) < 1:
        parser.error("--tokens, --heads and --block-size must be at least 1, and --topk at least 2")
    q, k, v = make_input(args)
    size = args.block_size

    dense, dense_time = timed(lambda: flash_attn_func(q, k, v, causal=True))
    backend = explain(flash_attn_func, q, k, v, causal=True).backend
    print(f"dense, {args.tokens} tokens, on {backend}: {dense_time * 1e3:.1f} ms")

    def report(title, kept, **sparsity):
        options = {"causal": True, "block_size": size, **sparsity}
        out, seconds = timed(lambda: flash_attn_func(q, k, v, **options))
        error = (out.float() - dense.float()).norm() / dense.float().norm()
        print(f"\n{title}, on {explain(flash_attn_func, q, k, v, **options).backend}: {seconds * 1e3:.1f} ms")
        print(f"speed-up {dense_time / seconds:.1f}x, error {error:.1%}; blocks kept (queries down, keys across):")
        draw(kept)

    indices, seconds = timed(lambda: topk_block_indices(q, k, args.topk, size, causal=True))
    mask = local_global_mask(args.tokens, args.tokens, size, local_blocks=args.topk - 1, causal=True, device=q.device)
    # Column 0 takes the -1s.
    chosen = mask.new_zeros(args.tokens, mask.shape[-1] + 1).scatter(1, indices[0, :, 0].long() + 1, True)[:, 1:]
    report(f"top-{args.topk} blocks (chosen in {seconds * 1e3:.1f} ms more)", chosen, block_indices=indices)
    report("local-plus-global mask", mask[0, 0], block_mask=mask)


if __name__ == "__main__":
    main()
