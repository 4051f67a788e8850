"""Plant an error in each stand-in for sparse attention, and print those that a check finds."""

import inspect

from sparse_checks import blocks, check_all, compressed, experts, indexer, latent, streams, zeroing

ERRORS = {
    blocks.fused_minimax_m3_qknorm_rope_kv_insert: ("interleaved=False", "interleaved=True"),
    blocks.gemma_rmsnorm_mxfp8: ("residual.add_(x)", "residual.add(x)"),
    blocks.minimax_m3_index_decode: ("first_blocks, last_blocks\n", "last_blocks, first_blocks\n"),
    blocks.minimax_m3_index_score: (".amax(-1)", ".amin(-1)"),
    blocks.minimax_m3_index_topk: ("visible - last_blocks", "visible"),
    blocks.minimax_m3_sparse_attn: ("picked[head, row]", "picked[0, row]"),
    blocks.minimax_m3_sparse_attn_decode: ("(lengths, steps)", "(lengths - 1, steps)"),
    compressed.compress_norm_rope_store_cpu: ("[ends] + 1 - ratio]", "[ends]]"),
    compressed.flash_mla_with_kvcache_cpu: ("scale, sinks)", "scale, None)"),
    compressed.fused_indexer_q_rope_quant: (" * head_scale", ""),
    compressed.fused_qnorm_rope_kv_insert_cpu: ("_rotated_at_end(key, angles)", "key"),
    compressed.project_output: ("-sin", "sin"),
    compressed.save_partial_states_cpu: ("positions % len(bias)", "0"),
    experts.biased_topk_cpu: ("(scores + bias)", "scores"),
    experts.clamped_experts: ("clamp(-limit, limit)", "clamp(max=limit)"),
    experts.hash_topk_cpu: (" * factor", ""),
    indexer.cp_gather_indexer_k_quant_cache: ("slots_of(table,", "slots_of(tables[0],"),
    indexer.fp8_fp4_mqa_logits: ("keys[start:end]", "keys[: end - start]"),
    indexer.fp8_fp4_paged_mqa_logits: ("row % steps]", "0]"),
    indexer.indexer_k_quant_and_cache: ("keys, slots)", "keys.bfloat16(), slots)"),
    indexer.per_token_group_quant_fp8: ("return x,", "return x.bfloat16(),"),
    indexer.top_k_per_row_decode: ("[row, :length]", "[row]"),
    indexer.top_k_per_row_prefill: ("start:end]", ":end]"),
    latent.fused_norm_rope: (" + index_bias", ""),
    latent.fused_q: ("], index_rope_interleave)", "])"),
    latent.sparse_latent_attention: ("picks[picks >= 0]", "picks"),
    latent.triton_convert_req_index_to_global_index: ("BLOCK_STRIDE_ROWS or ", ""),
    streams.hc_head_fused_cpu: (" * scale", ""),
    streams.hc_post_fused_cpu: (".transpose(1, 2)", ""),
    streams.hc_pre_fused_cpu: ("(rounds - 1)", "rounds"),
    zeroing.zero_kv_blocks: ("block * stride", "block * size"),
}

check_all()
for kernel, (right, wrong) in ERRORS.items():
    source, names = inspect.getsource(kernel), vars(inspect.getmodule(kernel))
    assert source.count(right) == 1, kernel
    exec("from __future__ import annotations\n" + source.replace(right, wrong), names)
    try:
        check_all()
    except AssertionError:
        print(kernel.__name__)
    names[kernel.__name__] = kernel
