"""The functions in `flash_attn.models` that convert other libraries' checkpoints to flash-attn's own GPT.

A project that copied that GPT imports them all, and calls one only to load such a checkpoint. They are left out, and
the alias serves this module under each of their modules' names.
"""

from ...._core.mirror.left_out import left_out

_NAMES = """
    baichuan_config_to_gpt2_config remap_state_dict_hf_baichuan
    bigcode_config_to_gpt2_config inv_remap_state_dict_hf_bigcode remap_state_dict_hf_bigcode
    btlm_config_to_gpt2_config remap_state_dict_hf_btlm
    falcon_config_to_gpt2_config remap_state_dict_hf_falcon
    gpt_neox_config_to_gpt2_config remap_state_dict_hf_gpt_neox
    gptj_config_to_gpt2_config remap_state_dict_hf_gptj
    config_from_checkpoint config_from_hf_checkpoint config_from_meta_checkpoint inv_remap_state_dict_hf_llama
    llama_config_to_gpt2_config remap_state_dict_hf_llama remap_state_dict_meta_llama state_dicts_from_checkpoint
    opt_config_to_gpt2_config remap_state_dict_hf_opt
"""
_REASON = "flash_attn.models is out of scope, so convert the checkpoint where the real flash-attn is installed"

globals().update({name: left_out(name, _REASON) for name in _NAMES.split()})
