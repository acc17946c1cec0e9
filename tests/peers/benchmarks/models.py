"""The shapes of real models' layers, as (N, K)."""

# Hidden size, the rows of Q, those of K or V, the feed-forward size and the vocabulary.
DENSE = {
    "Llama 3.2 1B": (2048, 2048, 512, 8192, 128256),
    "Llama 3 8B": (4096, 4096, 1024, 14336, 128256),
    "Llama 3 70B": (8192, 8192, 1024, 28672, 128256),
    "Qwen2.5 0.5B": (896, 896, 128, 4864, 151936),
    "Qwen2.5 7B": (3584, 3584, 512, 18944, 152064),
    "Qwen3 4B": (2560, 4096, 1024, 9728, 151936),
    "Qwen3 32B": (5120, 8192, 1024, 25600, 151936),
    "Gemma 3 1B": (1152, 1024, 256, 6912, 262144),
    "Gemma 3 4B": (2560, 2048, 1024, 10240, 262208),
    "Gemma 3 12B": (3840, 4096, 2048, 15360, 262208),
    "Gemma 3 27B": (5376, 4096, 2048, 21504, 262208),
    "Phi-4": (5120, 5120, 1280, 17920, 100352),
}
STORED_JOINED = {"Phi-4"}  # Q, K and V are one matrix, and so are gate and up.

# Hidden size, an expert's feed-forward size, the experts, and the choices for a token.
EXPERTS = {"Qwen3-30B-A3B": (2048, 768, 128, 8), "Mixtral": (4096, 14336, 8, 2), "gpt-oss-20b": (2880, 2880, 32, 4)}


def shapes_of(model):
    hidden, q, kv, inner, vocabulary = DENSE[model]
    first = (q + 2 * kv, 2 * inner) if model in STORED_JOINED else (q, kv, inner)
    return [*((rows, hidden) for rows in (*first, vocabulary)), (hidden, q), (hidden, inner)]


def every_shape():
    return sorted({shape for model in DENSE for shape in shapes_of(model)}, key=lambda shape: shape[0] * shape[1])
