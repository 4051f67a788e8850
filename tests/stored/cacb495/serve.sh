vllm serve /models/chat --max-model-len 4096
