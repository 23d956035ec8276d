"""A tiny Qwen4Exp with random weights, whose n-gram table is saved as 12 tensors."""

import torch


def write_qwen(comm, folder, with_vision=False):
    import transformers

    config = transformers.Qwen4ExpTextConfig(
        vocab_size=97,
        eos_token_id=0,
        hidden_size=32,
        num_hidden_layers=2,
        layer_types=["linear_attention"] * 2,
        use_cache=False,  # which needs a layer of full attention
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=16,
        linear_key_head_dim=8,
        linear_value_head_dim=8,
        linear_num_key_heads=2,
        linear_num_value_heads=2,
        moe_intermediate_size=16,
        shared_expert_intermediate_size=16,
        num_experts=2,
        num_experts_per_tok=1,
        hc_lowrank=8,
        ple_layer_ids=[1],
        ple_embed_dim=64,
        ngram_vocab_size_base=1000,
        split_ngram_parts=12,
    )
    kind = transformers.Qwen4ExpForCausalLM
    if with_vision:
        vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
        vision |= {"out_hidden_size": 32, "patch_size": 2, "num_position_embeddings": 4}
        config = transformers.Qwen4ExpConfig(text_config=config, vision_config=vision)
        kind = transformers.Qwen4ExpForConditionalGeneration
    if comm.rank == 0:
        torch.manual_seed(0)
        kind(config).save_pretrained(folder, max_shard_size="100KB")
    comm.barrier()
    return folder
