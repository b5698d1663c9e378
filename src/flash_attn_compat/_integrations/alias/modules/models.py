"""flash-attn's own GPT, BERT and ViT. They are left out, and the alias serves this module under each one's name.

Projects import them in files that also hold other models, or only to ask `isinstance`.
"""

from ...._core.mirror.left_out import left_out

_NAMES = """
    create_block create_mixer_cls create_mlp_cls
    GPTLMHeadModel GPTModel GPTPreTrainedModel combine_state_dicts_tp remap_state_dict_hf_gpt2 remap_state_dict_megatron
    shard_state_dict_tp
    BertEncoder BertForPreTraining BertLMPredictionHead BertModel BertPooler BertPreTrainedModel BertPreTrainingHeads
    BertPredictionHeadTransform inv_remap_state_dict remap_state_dict
    VisionTransformer init_weights_vit_timm vit_base_patch16_224
"""
_REASON = "flash_attn.models is out of scope, so use the project's other model class or install the real flash-attn"

globals().update({name: left_out(name, _REASON) for name in _NAMES.split()})
