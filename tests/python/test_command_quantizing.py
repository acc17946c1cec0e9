"""The command's mixes, importance files, calibration and sizes."""

import json
import os
import struct
import subprocess
import sys
from xml.etree import ElementTree

import gguf
import numpy as np
import pytest
import torch
from language_models import TEXT, divergence, finish, model_of, save, save_as_gguf, tokenizer

import kernlet
from kernlet.transformers import from_pretrained

BINARY = os.path.join(kernlet.install_prefix(), "bin", "kernlet")


class Workspace:
    """A folder with a Llama as `in` and `in.gguf`, and text for it."""

    def __init__(self, folder):
        self.folder, self.model = folder, save("llama", folder / "in")
        save_as_gguf(self.model, folder / "in.gguf")
        (folder / "text").write_text(TEXT)

    def run(self, arguments, python=sys.executable):
        line = [BINARY, "quantize", *arguments.split(), "--device", "cpu"]
        environment = os.environ | {"KERNLET_PYTHON": python}
        return subprocess.run(line, cwd=self.folder, env=environment, capture_output=True, text=True, check=False)

    def quantize(self, arguments):
        done = self.run(f"{arguments} --force --json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def refusal(self, arguments, **options):
        before = set(self.folder.iterdir())
        done = self.run(arguments, **options)
        assert done.returncode != 0
        assert set(self.folder.iterdir()) == before
        return done.stderr

    def divergence(self, name):
        is_file = name.endswith(".gguf")
        folder, file = (self.folder, {"gguf_file": name}) if is_file else (self.folder / name, {})
        return divergence(from_pretrained(folder, dtype=torch.float32, **file), self.model)

    @torch.no_grad()
    def importance(self):
        names, sums = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2), {}
        model = model_of("llama")
        for name, layer in model.model.named_modules(prefix="model"):
            if isinstance(layer, torch.nn.Linear):
                key = f"{names.get_name(name)}.weight"
                layer.register_forward_pre_hook(lambda _, x, key=key: sums.update({key: x[0][0].square().sum(0)}))
        model(tokenizer()(TEXT[:1024], return_tensors="pt").input_ids)
        return {name: each.numpy() for name, each in sums.items()}

    def save_importance(self, sums):
        """In both of llama-imatrix's layouts, as `new` and `old`."""
        writer, records = gguf.GGUFWriter(self.folder / "new", "imatrix"), struct.pack("<i", len(sums))
        for name, each in sums.items():
            writer.add_tensor(f"{name}.in_sum2", each[None])
            writer.add_tensor(f"{name}.counts", np.full((1, 1), 1024, "float32"))
            records += struct.pack(f"<i{len(name)}sii", len(name), name.encode(), 2, len(each)) + each.tobytes()
        finish(writer)
        (self.folder / "old").write_bytes(records + struct.pack("<ii4s", 2, 4, b"text"))

    def bytes_of(self, name):
        return (self.folder / name).read_bytes()


@pytest.fixture
def work(tmp_path):
    return Workspace(tmp_path)


def types_in(report):
    return {each["name"].removesuffix(".weight"): each["type"] for each in report["tensors"] if not each["kept"]}


@pytest.mark.parametrize(
    ("mix", "file_type", "main", "others"),
    [
        ("Q4_K_M", 15, "q4_k", {"blk.1.attn_v": "q6_k", "blk.1.ffn_down": "q6_k"}),
        ("iq4_xs", 30, "iq4_xs", {"blk.0.attn_v": "q5_k", "blk.1.attn_v": "q5_k"}),
        ("q3_k_s", 11, "q3_k", {}),
    ],
)
def test_a_mix_has_llama_quantizes_types(work, mix, file_type, main, others):
    types = types_in(work.quantize(f"in.gguf out.gguf --format {mix}"))
    assert len(types) == 16
    assert {name: each for name, each in types.items() if each != main} == others | {"output": "q6_k"}
    assert gguf.GGUFReader(work.folder / "out.gguf").fields["general.file_type"].contents() == file_type
    assert work.divergence("out.gguf") < 0.1


def test_a_split_model_gives_the_file_of_a_whole_one(work):
    save_as_gguf(work.model, work.folder / "split.gguf", split_max_tensors=8)
    work.quantize("split-00001-of-00003.gguf joined.gguf --format q4_k_m")
    work.quantize("in.gguf out.gguf --format q4_k_m")
    joined, whole = (gguf.GGUFReader(work.folder / each) for each in ("joined.gguf", "out.gguf"))
    assert joined.fields.keys() == whole.fields.keys()
    assert {t.name: t.data.tobytes() for t in joined.tensors} == {t.name: t.data.tobytes() for t in whole.tensors}


@pytest.mark.parametrize(
    ("arguments", "output"), [("in.gguf {} --format q3_k_m", "o.gguf"), ("in {} --format nf4", "o")]
)
def test_each_method_loses_less_than_the_one_before(work, arguments, output):
    work.save_importance(work.importance())
    losses = []
    for method in ("", "--imatrix new", "--calibration text --model in"):
        report = work.quantize(f"{arguments.format(output)} {method} --chart chart.svg")
        losses.append(work.divergence(output))
    assert losses[2] < 0.6 * losses[1] < 0.6 * 0.9 * losses[0]
    assert losses[2] / 3 < report["calibration"]["kl_divergence"] < 3 * losses[2]
    assert sum(each["output_error"] is not None for each in report["layers"]) == 2
    drawn = "".join(ElementTree.parse(work.folder / "chart.svg").getroot().itertext())
    assert all(each["name"] in drawn for each in report["layers"])
    assert not list(work.folder.glob("*.calibration"))


def test_the_experts_of_a_folder_are_calibrated_to_the_same_file_each_time(work):
    work.model = save("experts", work.folder / "experts")
    work.quantize("experts searched --format int4_grouped")
    for output in ("a", "b"):
        work.quantize(f"experts {output} --format int4_grouped --calibration text")
    assert work.bytes_of("a/model.safetensors") == work.bytes_of("b/model.safetensors")
    assert work.divergence("a") < 0.5 * work.divergence("searched")


def test_both_layouts_of_an_importance_file_give_the_same_model(work):
    sums = work.importance()
    sums["blk.0.attn_q.weight"][:] = 0
    sums["blk.0.ffn_up.weight"][:200] = 0
    del sums["blk.1.ffn_up.weight"]
    work.save_importance(sums)
    for layout in ("new", "old"):
        done = work.run(f"in.gguf {layout}.gguf --format iq4_xs --imatrix {layout}")
        assert 'quantized without it, since it lacks "blk.1.ffn_up.weight"' in done.stderr
    assert work.bytes_of("new.gguf") == work.bytes_of("old.gguf")
    work.quantize("in.gguf plain.gguf --format iq4_xs")
    assert work.divergence("new.gguf") < 1.5 * work.divergence("plain.gguf")


def test_a_bad_importance_file_is_refused(work):
    ones = np.ones(256, "float32")
    for sums, cause in (
        ({"blk.0.attn_q.weight": ones[:64]}, 'of another model: it has 64 values for "blk.0.attn_q.weight"'),
        ({"blk.7.ssm_in.weight": ones}, "of another model: no tensor to quantize is among its own"),
        ({"blk.0.attn_q.weight": ones * np.nan}, "negative, NaN or infinite"),
    ):
        work.save_importance(sums)
        for layout in ("new", "old"):
            assert cause in work.refusal(f"in.gguf out.gguf --format q4_k_m --imatrix {layout}")
    (work.folder / "cut").write_bytes(work.bytes_of("old")[:100])
    for other in ("cut", "text", "in.gguf"):
        assert "not an importance file" in work.refusal(f"in.gguf out.gguf --format q4_k_m --imatrix {other}")


@pytest.mark.parametrize(
    ("text", "cause"),
    [(b"\n", "text is empty"), (b"Too short.", "has 10 tokens"), (TEXT.encode("utf-16"), "it is not UTF-8")],
    ids=["empty", "short", "utf-16"],
)
def test_bad_text_is_refused(work, text, cause):
    (work.folder / "text").write_bytes(text)
    assert cause in work.refusal("in out --format nf4 --calibration text")


def test_a_request_that_cannot_be_met_is_refused(work):
    assert "--calibration needs Python" in work.refusal("in out --format nf4 --calibration text", python="absent")
    assert "with --model" in work.refusal("in/model.safetensors out.safetensors --format nf4 --calibration text")
    assert "has no search" in work.refusal("in out --format fp8_e4m3 --calibration text")
    assert "is a mix of types for a GGUF model" in work.refusal("in out --format q4_k_m")
    assert "the least is" in work.refusal("in.gguf out.gguf --size 100KB")
    assert "the least is" in work.refusal("in out --bits 2")


@pytest.mark.parametrize(("method", "rival"), [("--imatrix new", "q3_k_s"), ("--calibration text --model in", "mix")])
def test_a_size_is_filled_and_not_passed(work, method, rival):
    """Only calibration learns what matters in a model that was never trained. tests/peers has a trained one."""
    work.save_importance(work.importance())
    work.quantize(f"in.gguf mix.gguf --format q3_k_m {method}")
    size = len(work.bytes_of("mix.gguf"))
    work.quantize(f"in.gguf out.gguf --size {size} {method}")
    assert 0.98 * size < len(work.bytes_of("out.gguf")) <= size
    work.quantize("in.gguf q3_k_s.gguf --format q3_k_s --imatrix new")
    assert work.divergence("out.gguf") < work.divergence(f"{rival}.gguf")


def test_a_tensor_with_massive_activations_gets_more_bits(work):
    sums, sizes = work.importance(), []
    for factor in (1e3, 1e7):
        sums["blk.0.ffn_down.weight"][5] = factor * np.median(sums["blk.0.ffn_down.weight"])
        work.save_importance(sums)
        work.quantize("in.gguf out.gguf --bits 4 --imatrix new")
        sizes.append(kernlet.Checkpoint(work.folder / "out.gguf").entries["blk.0.ffn_down.weight"].nbytes)
    assert sizes[1] > 1.2 * sizes[0]


def test_more_bits_give_a_closer_folder(work):
    values, losses = sum(each.numel() for each in work.model.parameters()), []
    for bits in (7, 8, 10):
        assert len(set(types_in(work.quantize(f"in out --bits {bits}")).values())) > 1
        stored = sum(each.nbytes for each in kernlet.Checkpoint(work.folder / "out").values())
        assert 0.95 * bits < 8 * stored / values <= bits
        losses.append(work.divergence("out"))
    assert losses == sorted(losses, reverse=True)
