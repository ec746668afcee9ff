"""The entries of `config.json` that cannot change what a token mixer computes.

They matter only if no recipe reads them. Any other entry that is left unread is refused.
"""

import re
from typing import Any

_ABOUT_THE_FILE = (
    r"_.*|architectures|auto_map|custom_pipelines|name_or_path|model_name|organization",
    r"transformers_(version|weights)|transformers\.js_config|unsloth_.*|is_llama_config",
)
_ABOUT_RUNNING = (
    r"(torch_|mamba_ssm_(cache_)?)?dtype|use_bfloat16|torchscript|return_dict.*|use_cache|cache_.*",
    r"output_(attentions|hidden_states|scores|logits|past)|(attn|experts)_implementation",
    r"use_flash_att(n|ention)(_2)?|use_(mamba_kernels|mambapy|mem_eff_path)|fused_add_norm",
    r"num_logits_to_keep|mamba_chunk_size",
    r"chunk_size(_feed_forward)?|pretraining_tp|ep_size|base_model_.*_plan|language_model_only",
    r"keys_to_ignore_at_inference|ignore_keys_at_rope_validation",
)
_ABOUT_TRAINING = (
    r"initializer_range|init_std|.*dropout|.*_pdrop|gradient_checkpointing|ignore_index",
    r"rescale_prenorm_residual|time_step_(min|max|floor|rank|scale|init_scheme)",
    r"init_method|(mamba|linear)_dt_(min|max|init_floor)|linear_a_log_(min|max)",
    r"tf_legacy_loss|loss_type|aux_loss_alpha|seq_aux",
)
_ABOUT_TOKENS = (
    r".*_token_(ids?|index)|.*vocab_size.*|tokenizer_class|prefix|image_placeholder",
    r"(original_)?max_position_embeddings|model_max_length|(max_)?seq(uence)?_len(gth)?",
    r"initial_context_length",
)
_ABOUT_GENERATION = (
    r"(max|min)_(length|new_tokens)|max_time|early_stopping|stop_strings|do_sample|temperature",
    r"top_[kph]|(min|typical)_p|(epsilon|eta)_cutoff|.*_penalty|penalty_alpha|guidance_scale",
    r"num_(beams|beam_groups|return_sequences)|.*no_repeat_ngram_size|(bad|force)_words_ids",
    r".*suppress_tokens|sequence_bias|remove_invalid_values|renormalize_logits",
    r"(num_)?assistant_.*|target_lookbehind",
)
_ABOUT_HEADS_AND_TOWERS = (
    r"id2label|label2id|num_labels|problem_type|finetuning_task|task_specific_params",
    r"tie_(word_embeddings|embeddings|encoder_decoder)|logits_.*|final_logit_softcapping",
    r"use_embed_norm|(embedding|lm_head)_multiplier|(vision|audio)_config",
    r"is_(encoder_)?decoder|add_cross_attention|cross_attention_hidden_size|pruned_heads",
    r".*mtp_.*|num_nextn_predict_layers|chain_hidden_post_norm",
)
_ABOUT_MLPS_AND_RESIDUALS = (
    r"hidden_act(ivation)?|activation_situ_.*|swiglu_.*|.*intermediate_size|.*mlp_.*|mamba_use_mlp",
    r"(rms_)?norm_eps|residual_multiplier|residual_in_fp32|attn_res_block_size",
    r".*(moe|expert|router).*|route_scale|routed_scaling_factor|scoring_func",
    r"n_group|topk_(group|method)|norm_(topk_prob|after_topk)|use_grouped_topk",
    r"first_k_dense_replace|decoder_sparse_step|gate_activation|use_(gate_bias|global_scale)",
)
_ELSEWHERE = re.compile(
    "|".join(
        _ABOUT_THE_FILE
        + _ABOUT_RUNNING
        + _ABOUT_TRAINING
        + _ABOUT_TOKENS
        + _ABOUT_GENERATION
        + _ABOUT_HEADS_AND_TOWERS
        + _ABOUT_MLPS_AND_RESIDUALS
    )
)

# Features that no recipe adds unless it reads the entry, each with the value that turns it off.
_OFF: dict[str, Any] = {
    **dict.fromkeys(("bias", "attention_bias", "qkv_bias", "q_bias", "o_bias"), False),
    **dict.fromkeys(("alibi", "use_sliding_window", "use_mrope"), False),
    **dict.fromkeys(("use_full_rank_gate", "mla_use_output_gate"), False),
    "per_layer_config": {},
}


def is_harmless(key: str, value: Any) -> bool:
    return bool(_ELSEWHERE.fullmatch(key)) or (key in _OFF and value == _OFF[key])
