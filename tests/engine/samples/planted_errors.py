"""Plant one error at a time in a copy of the stand-ins, and print the function if a check fails."""

import contextlib
import io
import re
import runpy
import shutil
import sys
import tempfile
from pathlib import Path

# By file: the function, its right text, and the wrong one.
ERRORS = {
    "attention.py": [("attend_paged", "**LAYER_OPTIONS, ", "")],
    "batches.py": [("sequences", ".zero_()", "")],
    "convolution.py": [
        ("convolve", "inputs[:, x.shape[1] :]", "inputs[:, : width - 1]"),
        ("causal_conv1d_fn", "weight, bias, activation)", "weight, None, activation)"),
        ("causal_conv1d_update", "x.copy_(", "("),
        ("causal_conv1d_update_cpu_vec", "slot != padding", "True"),
    ],
    "delta_rule.py": [
        ("delta_rule", "now = now * decay[token]", "pass"),
        ("delta_rule", "state.copy_(now)", "pass"),
        ("fused_recurrent_gated_delta_rule", "initial_state[slot]", "initial_state[row]"),
        ("chunk_gated_delta_rule", "initial_state.float().clone()", "initial_state * 0"),
        ("fused_sigmoid_gating_delta_rule_update", " * beta_scale", ""),
        ("fused_recurrent_gated_delta_rule_packed_decode", "q, k = ", "k, q = "),
        ("chunk_kda_with_fused_gate", "g_bias, lower_bound)", "g_bias, None)"),
        ("fused_recurrent_kda_packed_decode", "A_log, dt_bias,", "A_log, None,"),
    ],
    "latent.py": [
        ("flash_attn_varlen_func", "causal=causal", "causal=False"),
        ("fused_kimi_k3_mla_key_concat_kv_cache_insert", "(latent, shared,", "(shared, latent,"),
        ("fused_kimi_k3_mla_decode_q_concat_kv_cache_insert", "[q, rest]", "[rest, q]"),
        ("decode_attention_fwd", "v_buffer.transpose", "k_buffer.transpose"),
    ],
    "layers.py": [("gated", "ACTIVATIONS[plain](x)", "x.relu()")],
    "sdpa.py": [
        ("complete_attention", "window or 0", "0"),
        ("complete_attention", "softcap or 0", "0"),
        ("complete_attention", '"sinks": sinks', '"sinks": None'),
    ],
    "state_space.py": [
        ("scan", "state.copy_(now)", "pass"),
        ("mamba_chunk_scan_fwd_cpu", "chunk_states[number] = state", "chunk_states[number] = 0"),
        ("selective_state_update_cpu", "state[target] = now", "state[source] = now"),
        ("selective_state_update", "dt_softplus, *slots", "False, *slots"),
        ("mamba_chunk_scan_combined_varlen", ".clamp(*dt_limit)", ""),
        ("mamba_chunk_scan_combined", "dt_bias, initial_states, dt_s", "dt_bias, None, dt_s"),
        ("selective_scan_fn", "has_initial_state, pad_slot_id", "None, pad_slot_id"),
    ],
}
PACKAGE, SOURCES = "vllm_compat_worker", Path(sys.argv[1])


def passes(file, function, right, wrong):
    with tempfile.TemporaryDirectory() as folder:
        path = shutil.copytree(SOURCES / PACKAGE, Path(folder, PACKAGE)) / "standins" / file
        source = path.read_text()
        body = re.search(rf"(?s)\ndef {function}\(.*?(\n\n\n|$)", source)[0]
        assert right in body, (function, right)
        path.write_text(source.replace(body, body.replace(right, wrong, 1)))
        for name in [name for name in sys.modules if name.startswith(PACKAGE)]:
            del sys.modules[name]
        sys.argv[1] = folder
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                for script in ("stand_in_checks.py", "recurrence_checks.py"):
                    runpy.run_path(str(Path(__file__).with_name(script)), run_name="checks")
        except AssertionError:
            return False
        return True


assert passes("state_space.py", "scan", "", "")
for file, errors in ERRORS.items():
    for error in errors:
        assert not passes(file, *error), error
        print(error[0])
