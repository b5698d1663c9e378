"""A tiny random model of any type, and inputs for it, made from what its config and its signature say."""

import inspect
import re

import torch
import transformers
from transformers.models.auto import modeling_auto as auto

VOCABULARY, LENGTH, IMAGE, PATCH = 160, 12, 16, 4
HEADS = [
    auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    auto.MODEL_MAPPING_NAMES,
]
# The value for each setting whose whole name fits the pattern. The first that fits counts.
SIZES = {
    r"(.*_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"(num_|n_)?(key_value|kv)_heads|(encoder|decoder|swa)_num_key_value_heads|linear_num_key_heads": 2,
    r"mamba_n_heads|mamba_num_heads|n_mamba_heads": 8,
    r"mamba_d_ssm": 128,
    r"attn_layer_period": 2,
    r"attn_layer_offset": 1,
    r"index_n_heads|indexer_n_heads|index_num_heads": 2,
    r"(.*_)?(n_head|n_heads|num_heads|attention_heads|linear_num_value_heads)": 4,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"(.*_)?(head_dim|d_kv|head_size|kv_channels|d_head)": 16,
    r"num_(hidden_|decoder_|encoder_)?layers|n_layers?|(en|de)coder_layers|depth": 2,
    r"(.*_)?(hidden_size|d_model|n_embd|embed_dim|embedding_size|projection_(dim|size)|hidden_dim)|dim|output_dim": 64,
    r"(.*_)?(intermediate_size|ffn_dim|d_ff|n_inner|mlp_dim|lora_rank)(_mlp)?|hidden_size_per_layer_input": 32,
    r"vision_output_dim|projector_(in|out)put_dim": 64,
    r"(num|n)_(local_|routed_)?experts|moe_num_experts": 4,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts": 2,
    r"indexer_kv_heads|n_group|topk_group|first_k_dense_replace|mamba_n_groups|n_groups": 1,
    r"(.*_)?sliding_window(_size)?|attention_chunk_size|local_attention|index_topk|indexer_budget": 4,
    r"mamba_d_state|(ssm_)?state_size|(mamba_)?chunk_size": 8,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"(.*_)?max_position_embeddings|n_positions": 128,
    r"max_source_positions|num_mel_bins": 16,
    r"image_size": IMAGE,
    r"patch_size": PATCH,
    r"mm_tokens_per_image|image_embedding_size": 4,
    r"window_size": 8,
    r"n_shared_experts|indexer_compress_ratio|index_kpool|index_group_size": 2,
    r"upsample_groups|adapter_in_dim|codebook_dim|codebook_size|vector_quantization_hidden_dimension": 64,
}
# These are set even where they are None.
NEEDED = (
    r"head_dim|num_key_value_heads|vocab_size|(n_|num_).*experts.*|moe_intermediate_size|index(er)?_\w+|top_k_experts"
)
# What to leave alone, tried in turn until the model runs.
KEEP = [
    "^$",
    "layers?$|depth|types?$|pattern|ratios",
    "image_size|patch_size|mel_bins|rope_[ps]",
    "(?<!vocab_)size$|dim$|heads$",
]
MIXED = ["linear_attention", "full_attention"]
# What no rule gives.
SETTINGS = {
    "chameleon": {"vocabulary_map": {"<image>": 159}},
    "emu3": {"vocabulary_map": {"<image>": 159, "<|extra_200|>": 158}},
    "esmc": {"num_key_value_heads": 4},
    "glm5_next_text": {"qk_rope_head_dim": 0, "qk_nope_head_dim": 16},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "gemma4_text": {"use_bidirectional_attention": "vision"},
    "granitemoehybrid": {"layer_types": MIXED if transformers.__version__ >= "5" else ["mamba", "attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mllama_text_model": {"cross_attention_layers": [1]},
    "nemotron_h": {"layers_block_type": MIXED},
    "qwen4_exp_text": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "sam": {"prompt_encoder_config": {"hidden_size": 64, "image_size": IMAGE, "patch_size": PATCH}},
    "sam_vision_model": {"global_attn_indexes": [1], "output_channels": 64, "num_pos_feats": 32},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"], "attention_head_dim": 32, "attention_hidden_size": 128},
    "zaya": {"num_experts_per_tok": 1},
    "xmod": {"default_language": "en_XX"},
}
SPECIAL_TOKENS = {"pad": 0, "bos": 1, "eos": 2, "decoder_start": 1}


def model_class(kind):
    names = next(head[kind] for head in HEADS if kind in head)
    return getattr(transformers, names if isinstance(names, str) else names[0])


def tiny_config(config, keep):
    """Settings whose names have `keep` in them stay as they are."""
    settings, layers = config.to_dict(), getattr(config, "num_hidden_layers", None)
    for name in config.sub_configs:
        if isinstance(part := getattr(config, name, None), transformers.PretrainedConfig):
            settings[name] = tiny_config(part, keep).to_dict()
    if config.is_encoder_decoder:
        settings["decoder_start_token_id"] = 1
    spare_tokens = iter(range(VOCABULARY - 1, 100, -1))
    for name, value in settings.items():
        size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)), None)
        if re.search(keep, name):
            continue
        if size is not None and (type(value) is int or (value is None and re.fullmatch(NEEDED, name))):
            settings[name] = size
        elif name == "depths":
            settings[name] = [min(depth, 2) for depth in value]
        elif name in ("attn_layer_indices", "fullatt_block_indexes", "deepstack_visual_indexes"):
            settings[name] = [1]
        elif re.search("token_(id|index)$", name) and value is not None:
            settings[name] = SPECIAL_TOKENS.get(name.removesuffix("_token_id"), next(spare_tokens))
        elif name in ("rope_parameters", "rope_scaling") and re.search("vl|omni|glm4v|ocr", config.model_type):
            rope = {"rope_type": "default", "partial_rotary_factor": 1.0, "mrope_section": [2, 3, 3]}
            settings[name] = value if "vision" in config.model_type else rope | (value or {}) | rope
        elif (
            isinstance(value, list)
            and len(value) == layers
            and re.search("types?$|layers|pattern|rope|ratios|limits|intermediate", name)
        ):
            other = next((x for x in value if x != value[0]), value[0])  # one layer of each of two kinds
            settings[name] = [value[0], other] if size is None else [size] * 2
    settings |= SETTINGS.get(config.model_type, {})
    if "kv_lora_rank" in settings:  # latent attention has as many key heads as query heads
        settings |= {"num_key_value_heads": 4, "head_dim": settings.get("qk_rope_head_dim"), "qk_head_dim": 16}
    for derived in "per_layer_config", "transformers_version", "out_features", "out_indices", "stage_names":
        settings.pop(derived, None)
    return type(config).from_dict(settings)


def build(kind, keep, implementation="eager", weights=None):
    config, cls = tiny_config(transformers.AutoConfig.for_model(kind), keep), model_class(kind)
    if not isinstance(config, cls.config_class) and isinstance(config.get_text_config(), cls.config_class):
        config = config.get_text_config()
    if weights is None:
        with torch.device("meta"):
            size = sum(p.numel() for p in cls._from_config(config, attn_implementation="eager").parameters())
        if size > 30e6:
            raise MemoryError(f"{size} parameters")
    torch.manual_seed(0)
    model = cls._from_config(config, attn_implementation=implementation).float().eval().requires_grad_(False)
    if weights is not None:
        model.load_state_dict(weights, strict=False)
        return model
    for name, parameter in model.named_parameters():  # as initialised, attention is uniform, or is gated off
        if name.endswith("A_log"):
            parameter.uniform_(-5, -1)
        elif parameter.dim() > 1:
            parameter.normal_(0, parameter[0].numel() ** -0.5 if parameter.dim() != 3 else 0.1)
        elif not parameter.any():
            parameter.normal_(0, 0.2)
    return model


def media(model, batch):
    """Inputs other than text, to try in turn, since a config seldom says what shape they have."""
    config, takes = model.config, inspect.signature(model.forward).parameters
    vision = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
    if grid := {"image_grid_thw", "grid_thw"} & takes.keys():
        name, grids = "pixel_values" if "pixel_values" in takes else "hidden_states", torch.tensor([[1, 4, 4]] * batch)
        for patch in (6 * PATCH**2,), (3 * PATCH**2,), (3, PATCH, PATCH):
            yield {name: torch.randn(16 * batch, *patch), min(grid): grids}
    elif "pixel_values" in takes:
        size = getattr(vision, "image_size", None) or 4 * IMAGE
        size = [size] * 2 if isinstance(size, int) else size
        for frames in ([], [getattr(vision, "num_frames", 1)]) if size[0] < 400 else ():
            image = {"pixel_values": torch.randn(batch, *frames, getattr(vision, "num_channels", 3), *size)}
            yield image
            yield image | {"image_sizes": torch.tensor([size] * batch)}
    elif "input_values" in takes:
        yield from ({"input_values": torch.randn(batch, *shape)} for shape in [(4000,), (1, 16000), (1024, 16)])
    elif "input_features" in takes:
        for features in 16, 80, 128, 160:
            yield {"input_features": torch.randn(batch, features, 32)}
            yield {"input_features": torch.randn(batch, 32, features)}
    elif "past_values" in takes:
        yield from ({"past_values": torch.randn(batch, *shape)} for shape in [(32, 1), (64,)])


def with_images(model, ids):
    """Text around an image, which may stand for any of several numbers of tokens."""
    takes, token = inspect.signature(model.forward).parameters, getattr(model.config, "image_token_id", None)
    for image in media(model, len(ids)) if "pixel_values" in takes else ():
        for count in (4, 16, 17, 1, 64) if token is not None else (0,):
            tokens = torch.cat([ids[:, :3], ids.new_full((len(ids), count), token or 0), ids[:, 3:]], 1)
            kinds = dict.fromkeys(
                {"token_type_ids", "mm_token_type_ids"} & takes.keys(), (tokens == (token or -1)).long()
            )
            yield {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), **kinds, **image}
