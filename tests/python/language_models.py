"""Small language models with a tokenizer, and text for them, which the tests of quantizing share."""

import gguf
import torch
import transformers as tf
from support import ROOT
from tokenizers import Tokenizer, models, pre_tokenizers

LICENSE = (ROOT / "LICENSE").read_text()
TEXT, UNSEEN = LICENSE[:5000], LICENSE[-1024:]
SIZES = {
    "vocab_size": 256, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 1, "head_dim": 64, "max_position_embeddings": 1024, "pad_token_id": None,
    "bos_token_id": None, "eos_token_id": None, "initializer_range": 0.05,
}  # fmt: skip
CONFIGS = {
    "llama": lambda: tf.LlamaConfig(**SIZES),
    "tied": lambda: tf.LlamaConfig(**SIZES, tie_word_embeddings=True),
    "experts": lambda: tf.Qwen3MoeConfig(**SIZES, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=256),
    "gpt2": lambda: tf.GPT2Config(vocab_size=256, n_embd=128, n_layer=2, n_head=2, initializer_range=0.05),
}


def tokenizer():
    """Each byte is a token."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    bytewise = Tokenizer(models.BPE({each: number for number, each in enumerate(alphabet)}, []))
    bytewise.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return tf.PreTrainedTokenizerFast(tokenizer_object=bytewise)


@torch.no_grad()
def model_of(name):
    """A few columns of each layer's input are much larger than the rest, as in trained models."""
    torch.manual_seed(0)
    model = tf.AutoModelForCausalLM.from_config(CONFIGS[name]()).eval()
    for key, parameter in model.named_parameters():
        if key.endswith(("layernorm.weight", "ln_1.weight", "ln_2.weight")):
            parameter.mul_(0.5)[::37] *= 8
    return model


def save(name, folder):
    model = model_of(name)
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return model


@torch.no_grad()
def predictions(model):
    tokens = tokenizer()(UNSEEN, return_tensors="pt").input_ids.view(4, -1).to(model.device)
    return model(tokens).logits.flatten(0, 1).float().log_softmax(-1).cpu()


def divergence(model, original):
    got, wanted = predictions(model), predictions(original)
    return float((wanted.exp() * (wanted - got)).sum(1).mean())


def finish(writer):
    for write in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file):
        write()
    writer.close()


def save_as_gguf(model, path, **splitting):
    """`model` is a Llama."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama", **splitting)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        values = parameter.detach()
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbours, not halves.
            values = values.view(-1, 2, config.head_dim // 2, values.shape[1]).transpose(1, 2).reshape(values.shape)
        writer.add_tensor(names.get_name(name, (".weight",)), values.numpy())
    finish(writer)
