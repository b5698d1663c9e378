"""Libraries to which a program hands its CUDA devices, and scGPT."""

import pytest
import torch
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

from flash_attn_compat import verify
from tests.vendors.projects.harness import load

TOKENS = torch.arange(10)[None]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    LlamaForCausalLM(LlamaConfig(vocab_size=64, **sizes, initializer_range=0.5)).save_pretrained(
        path := tmp_path_factory.mktemp("m")
    )
    return lambda attention, **options: AutoModelForCausalLM.from_pretrained(
        path, attn_implementation=attention, **options
    )


@pytest.mark.parametrize("device_map", ["auto", "cuda", {"": 0}])
def test_generation(llama, device_map):
    model = llama("flash_attention_2", device_map=device_map)
    with verify() as verifier:
        tokens = model.generate(TOKENS.cuda(), max_new_tokens=4)
    assert model.device.type == "cuda" and verifier.calls == 4
    assert torch.equal(tokens, llama("eager").generate(TOKENS, max_new_tokens=4).cuda())


def test_generation_on_two_devices(llama):
    device_map = {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.layers": 1, "model.norm": 1, "lm_head": 0}
    model = llama("flash_attention_2", device_map=device_map)
    assert [x.weight.device.index for x in (model.model.norm, model.lm_head)] == [1, 0]
    tokens = model.generate(TOKENS.cuda(), max_new_tokens=4)
    assert tokens.device.index == 0 and tokens.tolist() == llama("eager").generate(TOKENS, max_new_tokens=4).tolist()


@pytest.mark.parametrize("options", [{"bf16": True, "tf32": True}, {"fp16": True, "gradient_checkpointing": True}])
def test_trainer(llama, tmp_path, options):
    arguments = TrainingArguments(tmp_path, max_steps=1, report_to=[], **options)
    trainer = Trainer(
        llama("flash_attention_2"), arguments, train_dataset=[{"input_ids": TOKENS[0], "labels": TOKENS[0]}]
    )
    assert trainer.accelerator.device.type == "cuda"
    assert trainer.train().training_loss == pytest.approx(llama("eager")(TOKENS, labels=TOKENS).loss.item(), rel=0.02)


def test_diffusers_offloading():
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D"], "block_out_channels": [32]}
    pipeline = DDPMPipeline(UNet2DModel(4, layers_per_block=1, **blocks), DDPMScheduler())

    def image():
        return pipeline(generator=torch.Generator().manual_seed(0), num_inference_steps=2, output_type="np").images

    expected = image()
    assert (pipeline.to("cuda").device.type, (image() == expected).all()) == ("cuda", True)
    pipeline.unet.enable_group_offload(torch.device("cuda"), offload_type="leaf_level", use_stream=True)
    assert (image() == expected).all()


def test_scgpt():
    build = load("scgpt.model.model", parents=False).TransformerModel
    fast, eager = (
        build(20, 32, 2, 32, 2, vocab={"<pad>": 0}, dropout=0, use_fast_transformer=flash).to("cuda")
        for flash in (True, False)
    )
    eager.load_state_dict({name.replace("Wqkv.", "in_proj_"): value for name, value in fast.state_dict().items()})
    genes, values = torch.randint(1, 20, (2, 9)).cuda(), torch.rand(2, 9).cuda()
    padding = torch.arange(9, device="cuda") >= torch.tensor([[9], [5]], device="cuda")
    with torch.cuda.amp.autocast(), verify() as verifier:
        ours, theirs = (model(genes, values, padding)["cell_emb"] for model in (fast, eager))
    assert verifier.calls == 2
    torch.testing.assert_close(ours, theirs, atol=5e-3, rtol=0)
