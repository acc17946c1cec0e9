import re
import subprocess
import sys

import language_models as lm
import pytest
import torch
import transformers as tf
from support import ROOT, distance, same

import kernlet
from kernlet.transformers import sparse_attention

PATTERN = {"window": 9, "block": 16, "global_tokens": 2}


def model_with(name, implementation, device):
    model = lm.model_of(name).to(device)
    model.set_attn_implementation(implementation)
    return model.requires_grad_(False)


def dense_mask(length, device, causal=True):
    return kernlet.to_dense(kernlet.attention_mask(length, **PATTERN, causal=causal, like=device))[None, None]


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_it_is_dense_attention_under_the_same_mask(name, device):
    tokens = torch.randint(256, (2, 75), device=device)
    wanted = model_with(name, "sdpa", device)(tokens, attention_mask=dense_mask(75, device)).logits
    model = model_with(name, sparse_attention(**PATTERN), device)
    assert distance(model(tokens).logits, wanted) < 1e-4
    causal = torch.ones(2, 1, 75, 75, dtype=torch.bool, device=device).tril()
    assert distance(model(tokens, attention_mask=causal).logits, wanted) < 1e-4
    assert distance(model.half()(tokens).logits, wanted) < 2e-2


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_padded_batch_generates_what_each_sequence_does_alone(cache, device):
    model = model_with("llama", sparse_attention(**PATTERN), device)
    tokens, mask = torch.randint(1, 256, (2, 30), device=device), torch.ones(2, 30, dtype=torch.long, device=device)
    mask[1, :7] = 0
    options = {"max_new_tokens": 6, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    together = model.generate(
        tokens, attention_mask=mask, cache_implementation=cache, disable_compile=True, pad_token_id=0, **options
    )
    for row, skipped in enumerate((0, 7)):
        alone = model(together.sequences[row : row + 1, skipped:-1]).logits[0, -6:]
        assert distance(torch.stack(together.logits)[:, row], alone) < 1e-4


def test_an_encoder_sees_both_sides(device):
    config = tf.BertConfig(
        vocab_size=50, hidden_size=64, num_hidden_layers=2, num_attention_heads=2, intermediate_size=64
    )
    model, tokens = tf.AutoModel.from_config(config).to(device).eval(), torch.randint(50, (1, 40), device=device)
    wanted = model(tokens, attention_mask=dense_mask(40, device, causal=False))[0]
    model.set_attn_implementation(sparse_attention(**PATTERN))
    assert distance(model(tokens)[0], wanted) < 1e-5
    with pytest.raises(kernlet.UnsupportedError, match="no dropout"):
        model.train()(tokens)


def test_from_pretrained_takes_the_name_and_a_wide_window_changes_nothing(tmp_path):
    model = lm.save("llama", tmp_path)
    loaded = tf.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation=sparse_attention(window=4096))
    assert lm.divergence(loaded, model) < 1e-6
    loaded.save_pretrained(tmp_path / "again")
    same(lm.predictions(tf.AutoModelForCausalLM.from_pretrained(tmp_path / "again")), lm.predictions(model))


def test_what_it_lacks_is_refused():
    name, tokens = sparse_attention(window=4), torch.ones(1, 8, dtype=torch.long)
    capped = tf.AutoModel.from_config(tf.Gemma2Config(**lm.SIZES), attn_implementation=name).eval()
    with pytest.raises(kernlet.UnsupportedError, match="cap on the scores"):
        capped(tokens)
    with pytest.raises(kernlet.UnsupportedError, match="no bias"):
        model_with("llama", name, "cpu")(tokens, attention_mask=torch.randn(1, 1, 8, 8))


def test_the_example_of_a_sparse_transformer(device):
    options = ["--length", "64", "--sparsity", "0.5", "--heads", "1", "--layers", "1", "--device", device]
    command = [sys.executable, ROOT / "docs/examples/sparse_transformer.py", *options]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    errors = [float(each) for each in re.findall(r"error (\S+)", printed)]
    assert all(error < limit for error, limit in zip(errors, (1e-3, 2e-3, 2e-3, 2e-2, 2e-2), strict=True))
