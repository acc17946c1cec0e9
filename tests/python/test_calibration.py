"""kernlet.calibration, on models in memory."""

import math

import pytest
import torch
from language_models import TEXT, divergence, model_of, predictions, tokenizer
from support import normal, same

import kernlet
import kernlet.torch as kt
from kernlet._encodings import Encoding
from kernlet.calibration import quantize_model
from kernlet.calibration._feedback import Statistics, quantize_with
from kernlet.calibration._text import sequences_of

SEARCHED = [name for name, each in kernlet.formats().items() if each["has_search"]]


def calibrated(model, format="int4_grouped", text=TEXT, **options):
    quantize_model(model, format, text, tokenizer(), **options)
    return model


def statistics_of(x):
    statistics = Statistics(x)
    statistics.add(x)
    return statistics


@pytest.mark.parametrize("name", SEARCHED)
def test_feedback_lowers_the_error_of_a_layers_output(name, device):
    w = torch.tensor(normal(32, 256) * 0.02, device=device)
    x = torch.tensor((normal(4096, 24, seed=1) @ normal(24, 256, seed=2)) + normal(4096, 256, seed=3), device=device)
    statistics = statistics_of(x[:3072])
    fed, searched = quantize_with(w, Encoding(name), [statistics]), kernlet.quantize(w, name, search=True)
    errors = [(x[3072:] @ (kernlet.dequantize(q) - w).T).norm() for q in (fed, searched)]
    assert errors[0] < 0.6 * errors[1]


def test_a_drift_that_is_only_noise_does_little_harm_with_few_tokens(device):
    w, x, noise = (
        torch.tensor(normal(rows, 512, seed=seed), device=device) for seed, rows in enumerate((64, 1024, 1024))
    )
    statistics = Statistics(x)
    statistics.add(x, x + 0.5 * noise)
    with_drift, without = (quantize_with(w, Encoding("q4_k"), [each]) for each in (statistics, statistics_of(x)))
    assert (kernlet.dequantize(with_drift) - w).norm() < 1.5 * (kernlet.dequantize(without) - w).norm()


@pytest.mark.parametrize("name", ["int4_grouped", "nf4", "q4_k"])
@pytest.mark.parametrize("kind", ["one token", "dead columns", "zeros", "huge column"])
def test_a_singular_hessian_leaves_every_column_near_its_values(name, kind, device):
    w, x = (torch.tensor(normal(rows, 256, seed=rows), device=device) for rows in (32, 600))
    scales = {"dead columns": torch.arange(256) % 4 == 0, "zeros": torch.zeros(256)}
    scales["huge column"] = 1 + 1e4 * torch.eye(256)[7]
    x = x[:1].expand(600, -1) if kind == "one token" else x * scales[kind].to(device)
    errors = (kernlet.dequantize(quantize_with(w, Encoding(name), [statistics_of(x)])) - w).norm(dim=0)
    assert errors.max() < 0.5 * math.sqrt(32)


@pytest.mark.parametrize(
    ("name", "format"), [("llama", "int4_grouped"), ("tied", "q4_k"), ("experts", "nf4"), ("gpt2", "int4_grouped")]
)
def test_calibration_beats_the_search_on_other_text(name, format, device):
    original, model = model_of(name), model_of(name)
    steps = []
    report = quantize_model(model, format, TEXT, tokenizer(), device=device, progress=lambda *at: steps.append(at))
    assert divergence(model, original) < 0.5 * divergence(kt.quantize_model(model_of(name), format), original)
    held_out = sequences_of(TEXT, tokenizer(), original, len(TEXT)).held_out
    with torch.no_grad():
        got, wanted = (each(held_out).logits.log_softmax(-1) for each in (model, original))
    assert report.kl_divergence == pytest.approx(float((wanted.exp() * (wanted - got)).sum(-1).mean()), rel=0.1)
    assert report.perplexity == pytest.approx(report.original_perplexity, rel=0.1)
    assert (report.calibration_tokens, report.held_out_tokens) == (4096, 512)
    assert len(report.layer_errors) == 2
    assert all(0 < each < 0.2 for each in report.layer_errors.values())
    assert "KL divergence" in str(report)
    assert steps == sorted(steps)
    assert steps[-1] == (2, 2)


def test_experts_that_the_text_never_reaches_are_searched():
    original, model = model_of("experts"), calibrated(model_of("experts"), text="a" * 2000)
    assert divergence(model, original) < 3 * divergence(
        kt.quantize_model(model_of("experts"), "int4_grouped"), original
    )


@pytest.mark.parametrize("name", ["llama", "experts"])
def test_an_interrupted_run_resumes_to_the_same_model(name, tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    model = model_of(name)
    with pytest.raises(KeyboardInterrupt):
        calibrated(model, resume=tmp_path, progress=interrupt)
    same(predictions(model), predictions(model_of(name)))
    finished = {each: each.stat().st_mtime_ns for each in tmp_path.glob("*.quantized")}
    assert len(finished) >= 6

    def check(*_):
        assert {each: each.stat().st_mtime_ns for each in finished} == finished

    same(predictions(calibrated(model, resume=tmp_path, progress=check)), predictions(calibrated(model_of(name))))
    assert not list(tmp_path.iterdir())

    with pytest.raises(KeyboardInterrupt):
        calibrated(model_of(name), text=TEXT.upper(), resume=tmp_path, progress=interrupt)
    same(predictions(calibrated(model_of(name), resume=tmp_path)), predictions(model))


def test_bad_input_is_named_and_changes_nothing():
    model = model_of("llama")
    for text, cause in (("", "has 0 tokens"), (" \n" * 500, "has 0 tokens"), ("Too short.", "has 10 tokens")):
        with pytest.raises(kernlet.BadDataError, match=cause):
            calibrated(model, text=text)
    with pytest.raises(kernlet.KernletError, match="fp8_e4m3 has no search"):
        calibrated(model, "fp8_e4m3")
    model.model.layers[1].input_layernorm.weight.data[3] = math.inf
    with pytest.raises(kernlet.BadDataError, match=r"layers\.1\.self_attn\.q_proj is NaN or infinite"):
        calibrated(model)
    assert not any(isinstance(each, kt.Linear) for each in model.modules())
