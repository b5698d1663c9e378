"""Continuous batching over a paged KV cache. Requests join when a seat and pages are free, and leave when they end.

    python examples/serve.py --check

transformers supplies the weights and everything but attention: `flash_attn_varlen_func` prefills the requests that
join, and `flash_attn_with_kvcache` decodes one token for all of them.
"""

import argparse
import time
from collections import deque
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

from flash_attn_compat import flash_attn_varlen_func, flash_attn_with_kvcache

PROMPTS = [
    "What is the capital of France?",
    "Explain in a few sentences why the sky is blue.",
    "Say hello.",
    "Write a Python function that reverses a string.",
    "Name three planets.",
    "Give me one tip for a better night's sleep.",
    "What is 12 plus 30?",
    "Write a short poem about the sea.",
]


@dataclass(eq=False)
class Job:
    prompt: list[int]
    reply: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)


def attention(module, q, k, v, mask, scaling, attend, **_):
    """transformers calls this in each layer, with heads before tokens, and passes `attend` on from our model call."""
    return attend(module.layer_idx, *(x.transpose(1, 2) for x in (q, k, v)), scaling), None


class Server:
    def __init__(self, model, pages, page_size, max_batch, max_new_tokens):
        self.model, self.page_size, self.max_batch, self.max_new_tokens = model, page_size, max_batch, max_new_tokens
        config = model.config
        shape = (config.num_hidden_layers, 2, pages, page_size, config.num_key_value_heads, config.head_dim)
        self.cache = torch.empty(shape, dtype=model.dtype, device=model.device)
        self.free = list(range(pages))
        self.stop_tokens = self.tensor(model.generation_config.eos_token_id).flatten().tolist()

    def run(self, jobs):
        """Yields each job as it ends."""
        waiting, running = deque(jobs), []
        while waiting or running:
            joining = []
            while waiting and len(running) + len(joining) < self.max_batch and self.reserve(waiting[0]):
                joining.append(waiting.popleft())
            if not joining and not running:
                raise SystemExit("a request does not fit in the cache; raise --pages")
            batch, logits = (joining, self.prefill(joining)) if joining else (running, self.decode(running))
            for job, token in zip(batch, logits.argmax(-1).tolist(), strict=True):
                job.reply.append(token)
            running = running + joining
            for job in [job for job in running if self.has_ended(job)]:
                running.remove(job)
                self.free += job.pages
                yield job

    def reserve(self, job):
        """Take the pages for the longest reply now, so that no request is ever evicted."""
        count = -(-(len(job.prompt) + self.max_new_tokens) // self.page_size)
        if count <= len(self.free):
            job.pages = [self.free.pop() for _ in range(count)]
        return bool(job.pages)

    def has_ended(self, job):
        return job.reply[-1] in self.stop_tokens or len(job.reply) == self.max_new_tokens

    def prefill(self, jobs):
        lengths = [len(job.prompt) for job in jobs]
        offsets, longest, table = self.tensor([0, *accumulate(lengths)]), max(lengths), self.block_table(jobs)
        rows = self.tensor([row for row, length in enumerate(lengths) for _ in range(length)])
        positions = self.tensor([position for length in lengths for position in range(length)])
        slots = table[rows, positions // self.page_size], positions % self.page_size

        def attend(layer, q, k, v, scale):
            k_cache, v_cache = self.cache[layer]
            k_cache[slots], v_cache[slots] = k[0], v[0]
            return flash_attn_varlen_func(
                q[0], k_cache, v_cache, offsets, offsets, longest, longest,
                softmax_scale=scale, causal=True, block_table=table,
            )[None]  # fmt: skip

        tokens = self.tensor([[token for job in jobs for token in job.prompt]])
        return self.model(
            tokens, position_ids=positions[None], logits_to_keep=offsets[1:] - 1, use_cache=False, attend=attend
        ).logits[0]

    def decode(self, jobs):
        cached, table = self.tensor([len(job.prompt) + len(job.reply) - 1 for job in jobs]), self.block_table(jobs)

        def attend(layer, q, k, v, scale):
            k_cache, v_cache = self.cache[layer]
            return flash_attn_with_kvcache(
                q, k_cache, v_cache, k, v, cache_seqlens=cached, block_table=table, softmax_scale=scale
            )

        tokens = self.tensor([job.reply[-1:] for job in jobs])
        return self.model(tokens, position_ids=cached[:, None], use_cache=False, attend=attend).logits[:, 0]

    def block_table(self, jobs):
        return pad_sequence([self.tensor(job.pages) for job in jobs], batch_first=True, padding_value=-1)

    def tensor(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.model.device)


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Llama-style chat model")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--max-new-tokens", type=positive, default=48)
    parser.add_argument("--max-batch", type=positive, default=4, help="requests in flight")
    parser.add_argument("--pages", type=positive, default=64)
    parser.add_argument("--page-size", type=positive, default=16)
    parser.add_argument("--check", action="store_true", help="compare the tokens with transformers' generate")
    args = parser.parse_args()

    AttentionInterface.register("serve", attention)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype, attn_implementation="serve")
    model.to(args.device)
    chats = [[{"role": "user", "content": prompt}] for prompt in args.prompts]
    encoded = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True)
    jobs = {Job(tokens): prompt for tokens, prompt in zip(encoded["input_ids"], args.prompts, strict=True)}

    server = Server(model, args.pages, args.page_size, args.max_batch, args.max_new_tokens)
    start = time.perf_counter()
    for job in server.run(jobs):
        print(f"> {jobs[job]}\n{tokenizer.decode(job.reply, skip_special_tokens=True)}\n")
    seconds, tokens = time.perf_counter() - start, sum(len(job.reply) for job in jobs)
    print(f"{tokens} tokens in {seconds:.1f} s: {tokens / seconds:.1f} tokens per second")

    if args.check:
        model.set_attn_implementation("sdpa")
        for job, prompt in jobs.items():
            ids = torch.tensor([job.prompt], device=model.device)
            stock = model.generate(
                ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=args.max_new_tokens
            )
            if stock[0].tolist() != job.prompt + job.reply:
                raise SystemExit(f"the reply to {prompt!r} differs from generate's")
        print(f"all {len(jobs)} replies equal generate's")


if __name__ == "__main__":
    main()
