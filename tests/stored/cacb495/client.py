import vllm

vllm.SamplingParams(use_beam_search=True)
