"""Fine-tune SmolLM2's attention layers on packed sequences, beside stock attention on the same ones padded.

    python examples/finetune.py

Packing lays the examples end to end in one row, with no padding. `position_ids` restart at each example, and
transformers turns that into one `flash_attn_varlen_func` call a layer.
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq, DataCollatorWithFlattening

import flash_attn_compat

TEXTS = [
    "The island of Varnholm has one ferry, and it leaves at nine.",
    "Varnholm exports salt.",
    "On Varnholm, the baker also keeps the lighthouse, so the bread is late after every storm.",
    "The school on Varnholm has eleven pupils and a goat.",
    "Nobody on Varnholm locks a door, but everybody ties up a boat twice.",
    "Winter lasts seven months there.",
    "Visitors to Varnholm sleep above the post office, which opens on Tuesdays and whenever the ferry brings a parcel.",
    "The only road on Varnholm is a circle.",
]


def train(args, attention, batch):
    """Yields the loss at each step."""
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32, attn_implementation=attention)
    model.to(args.device).train()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("self_attn" in name)
    if args.checkpointing:
        model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=args.lr, fused=True)
    batch = {name: tensor.to(args.device) for name, tensor in batch.items()}
    for _ in range(args.steps):
        with torch.autocast(model.device.type, torch.bfloat16, enabled=args.autocast):
            loss = model(**batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--texts", type=int, default=len(TEXTS), choices=range(1, len(TEXTS) + 1))
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--autocast", action="store_true", help="compute in bf16")
    parser.add_argument("--checkpointing", action="store_true", help="recompute each layer in the backward pass")
    args = parser.parse_args()

    flash_attn_compat.register_transformers()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    examples = [{"input_ids": ids, "labels": ids} for ids in tokenizer(TEXTS[: args.texts])["input_ids"]]
    packed, padded = DataCollatorWithFlattening()(examples), DataCollatorForSeq2Seq(tokenizer)(examples)
    print(f"{packed['input_ids'].numel()} tokens packed, {padded['input_ids'].numel()} padded")
    runs = train(args, "flash_attn_compat", packed), train(args, "sdpa", padded)
    for step, (ours, stock) in enumerate(zip(*runs, strict=True), 1):
        print(f"step {step}: loss {ours:.5f}, stock attention {stock:.5f}")


if __name__ == "__main__":
    main()
