"""Compares every type of model with eager attention, under both names. Usage: every_model.py [TYPE...]"""

import inspect
import re
import resource
import signal
import sys
import time
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers
from transformers.models.auto.configuration_auto import model_type_to_module_name

import flash_attn_compat
from flash_attn_compat._core.delta_rule.op import DELTA_RULE
from flash_attn_compat._core.dispatch import op
from tests.support.tiny_transformers import VERSION_4
from tests.vendors.frameworks.tiny_models import HEADS, KEEP, LENGTH, build, media, with_images

NAMES = "flash_attn_compat", "flash_attention_2"
SECONDS = 10  # of processor time for each type
# In transformers 4, these encoders ignore their padding mask, and Moshi sees the future unless it is given one.
EAGER_IS_WRONG = {("qwen2_audio_encoder", "right"), ("voxtral_encoder", "right"), ("moshi", "packed")}
LENGTHS = [7, 5]  # of the packed samples
IDS = torch.randint(3, 100, (2, LENGTH), generator=torch.Generator().manual_seed(0))
IDS[:, 5:7] = torch.tensor([2, 100])  # some models pool at the end-of-text token, or at the largest


def may_use_our_attention(kind):
    """From its source, to spare importing and building the rest."""
    folder = Path(transformers.__file__).parent / "models" / model_type_to_module_name(kind)
    source = "".join(file.read_text() for file in folder.glob("modeling_*.py"))
    return "ALL_ATTENTION_FUNCTIONS" in source or "_supports_flash_attn = True" in source


def outputs(model, inputs, real=None):
    """The first output that has passed through attention, at the real tokens."""
    torch.manual_seed(0)
    result = model(**inputs)
    first = next(x for x in result.values() if isinstance(x, torch.Tensor) and x.is_floating_point())
    return first[real.bool()] if real is not None and first.shape[:2] == real.shape else first


def generated(model, inputs, **options):
    options |= {"output_logits": True, "return_dict_in_generate": True, "do_sample": False, "num_beams": 1}
    options["disable_compile"] = True
    return torch.stack(model.generate(**inputs, min_new_tokens=3, max_new_tokens=3, **options).logits)


def cases(model):
    """For each case, ways to run it. The first that eager attention can run is used."""
    takes = inspect.signature(model.forward).parameters
    ids, places = IDS, torch.arange(LENGTH)
    masks = {"plain": places >= torch.tensor([[0], [0]]), "left": places >= torch.tensor([[0], [4]])}
    masks["right"] = masks["left"].flip(1)
    extras = [{}, *media(model, 2)]
    decoder = {"decoder_input_ids": ids.flip(1)} if "decoder_input_ids" in takes else {}

    def text(mask):
        return {"input_ids": ids * mask, "attention_mask": mask.long()} if "input_ids" in takes else {}

    def forward(inputs, real=None):
        return lambda model: outputs(model, inputs, real)

    for name, mask in masks.items():
        if "input_ids" in takes or name == "plain":
            yield name, [forward(text(mask) | decoder | extra, None if decoder else mask) for extra in extras]
    if "input_ids" not in takes and "attention_mask" in takes:
        sizes = [(extra, size) for extra in extras for x in extra.values() for size in x.shape[1:]]
        padded = [
            extra | {"attention_mask": (torch.arange(n) < torch.tensor([[n], [n // 2]])).long()} for extra, n in sizes
        ]
        yield "right", [forward(inputs | decoder) for inputs in padded]
    if "input_ids" in takes:
        yield "images", [forward(inputs | decoder) for inputs in with_images(model, ids)]
    for name in {"token_type_ids", "mm_token_type_ids"} & takes.keys() if "input_ids" in takes else ():
        span = {name: ((places > 4) & (places < 10)).long().expand(2, -1)}
        yield name, [forward(text(masks["left"]) | decoder | span, None if decoder else masks["left"])]
    if model.can_generate():
        for cache in None, "static":
            inputs = [text(masks["left"]) | extra for extra in extras]
            runs = [lambda model, x=x, cache=cache: generated(model, x, cache_implementation=cache) for x in inputs]
            yield f"{cache or 'dynamic'} cache", runs
    if {"input_ids", "position_ids"} <= takes.keys() and not decoder:
        positions = torch.cat([torch.arange(length) for length in LENGTHS])
        for name, rows in ("packed", 1), ("packed rows", 2):
            inputs = {"input_ids": ids[:rows], "position_ids": positions.expand(rows, -1), "use_cache": False}
            yield name, [forward(inputs)]
    if "input_ids" in takes:
        name, later = "decoder_input_ids" if decoder else "input_ids", torch.cat([ids[:, :-1], ids[:, -1:] + 1], 1)
        inputs = text(masks["left"]) | decoder
        # On eager attention this is zero for a decoder, and so it must be on ours.
        yield (
            "future",
            [lambda model: (outputs(model, inputs | {name: later}) - outputs(model, inputs | {name: ids}))[:, 4:-1]],
        )


def apart(model):
    """What the packed case should give. Eager attention lets some models' samples see each other."""
    parts = [{"input_ids": part, "position_ids": torch.arange(part.shape[1])[None]} for part in IDS.split(LENGTHS, 1)]
    return torch.cat([outputs(model, inputs) for inputs in parts], 1)


def agree(got, right):
    return got.shape == right.shape and torch.allclose(
        got, right, rtol=2e-3, atol=2e-4 * max(1, right.nan_to_num(0, 0, 0).abs().max())
    )


def attempt(run, *args):
    try:
        return run(*args)
    except Exception as error:
        return error.with_traceback(None)  # which would keep the model alive


def describe(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:150]}"


def on_eager(kind, keep):
    """The model, and what it gives in each case that it can run."""
    eager, expected, errors = build(kind, keep), {}, [TypeError("we have no input for it")]
    torch.manual_seed(1)
    for case, runs in cases(eager):
        for run in () if VERSION_4 and (kind, case.split()[0]) in EAGER_IS_WRONG else runs:
            if isinstance(right := attempt(run, eager), Exception):
                errors.append(right)
            elif not right.isnan().any():
                expected[case] = run, right
                break
    if not expected:
        raise errors[:2][-1]
    return eager, expected


def check(kind, calls):
    """Yields a verdict for each name, with its details."""
    errors = []
    for keep in KEEP:
        if not isinstance(built := attempt(on_eager, kind, keep), Exception):
            break
        errors.append(built)
    else:
        yield from ((name, "not built", describe(errors[0])) for name in NAMES)
        return
    eager, expected = built
    for name in NAMES:
        model, faults = attempt(build, kind, keep, name, eager.state_dict()), []
        if isinstance(model, Exception):
            yield name, "refused" if isinstance(model, ValueError) else "wrong", describe(model)
            continue
        calls.clear()
        for case, (run, right) in expected.items():
            got = attempt(run, model)
            if isinstance(got, Exception):
                faults.append(f"{case}: {describe(got)}")
            elif not (agree(got, right) or ("packed" in case and agree(got, apart(eager)[: len(got)]))):
                # They differ on a row that sees no key, and where a model misreads the mask of eager attention.
                sdpa = attempt(lambda run=run: run(build(kind, keep, "sdpa", eager.state_dict())))
                faults += [f"{case}: differs"] * (isinstance(sdpa, Exception) or not agree(got, sdpa))
        if any("GatedDeltaNet" in type(layer).__name__ for layer in model.modules()) and DELTA_RULE not in calls:
            faults.append("its delta rule is not ours")
        refused = all(re.search("ValueError|NotImplementedError", fault) for fault in faults)
        verdict = ("refuses a case" if refused else "wrong") if faults else "agrees" if calls else "has no call for us"
        verdict = "too slow" if any("TimeoutError" in fault for fault in faults) else verdict
        yield name, verdict, "; ".join(faults) or ", ".join(expected)


def give_up(*_):
    raise TimeoutError(f"over {SECONDS} s")


def main():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    flash_attn_compat.install()
    flash_attn_compat.register_transformers()
    calls, counts = [], Counter()
    op.interceptors.append(lambda op, plan, call: calls.append(op) or plan.kernel.forward(call))
    resource.setrlimit(resource.RLIMIT_DATA, (6 * 2**30,) * 2)  # a model that did not shrink fails, and no more
    signal.signal(signal.SIGVTALRM, give_up)
    for kind in sys.argv[1:] or filter(may_use_our_attention, sorted({kind for head in HEADS for kind in head})):
        signal.setitimer(signal.ITIMER_VIRTUAL, SECONDS, 1)
        start = time.process_time()
        with torch.no_grad():
            for name, verdict, details in check(kind, calls):
                counts[name, verdict] += 1
                print(f"{kind}\t{name}\t{verdict}\t{details}\t{time.process_time() - start:.1f} s", flush=True)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    for (name, verdict), count in sorted(counts.items()):
        print(f"{name}: {count} {verdict}")
    return any(verdict == "wrong" for _, verdict in counts)


if __name__ == "__main__":
    sys.exit(main())
