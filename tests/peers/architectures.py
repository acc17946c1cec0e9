"""Writes core/cli/architectures.def, from what the installed transformers does with each architecture's checkpoint.

Each model is built without weights, and its keys are followed from saving to loading. It takes about eight minutes.
"""

import re
import sys
import warnings
from collections import defaultdict
from pathlib import Path

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key, revert_weight_conversion
from transformers.models.auto import modeling_auto
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.quantizers_utils import should_convert_module

TABLE = Path(__file__).parents[2] / "core/cli/architectures.def"
TASKS = (
    "CAUSAL_LM IMAGE_TEXT_TO_TEXT SEQ_TO_SEQ_CAUSAL_LM SPEECH_SEQ_2_SEQ MASKED_LM IMAGE_CLASSIFICATION MULTIMODAL_LM"
)
# Published models have layers that these architectures' defaults lack.
VARIANTS = {"Dinov2Model": {"use_swiglu_ffn": True}, "Dinov2WithRegistersModel": {"use_swiglu_ffn": True}}
# The command keeps and skips these in any architecture. See layers.cpp and skip_list.cpp.
KEPT_BY_NAME = re.compile(r"embed|embd|emb$|wte$|wpe$|shared$|codebook|lm_head|norm|_bias$|\.gate$|\.router(\.|$)")
HEADS = re.compile(r"(lm_head|embed_out|proj_out|output_projection|vocab_projector|predictions\.decoder)$")
EXPERT = re.compile(r"\.experts\.\d")
NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


def classes():
    """Each class with a head for a common task, and the base model of every other architecture."""
    by_task = [getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES") for task in TASKS.split()]
    bases = {
        kind: name for kind, name in modeling_auto.MODEL_MAPPING_NAMES.items() if all(kind not in t for t in by_task)
    }
    names = {name if isinstance(name, str) else name[0] for each in (*by_task, bases) for name in each.values()}
    return sorted(names | set(VARIANTS))


def with_few_experts(config):
    for key in ("num_experts", "num_local_experts", "n_routed_experts"):
        if isinstance(vars(config).get(key), int):
            setattr(config, key, min(getattr(config, key), 8))
    for key in config.sub_configs:
        if getattr(config, key, None) is not None:
            with_few_experts(getattr(config, key))
    return config


def build(name):
    kind = getattr(transformers, name)
    with torch.device("meta"):
        return kind(with_few_experts(kind.config_class(**VARIANTS.get(name, {}))))


def follow_keys(model):
    """For each saved key: its shape, its loaded key, and whether an operation lies between the two."""
    state = model.state_dict()
    untied = {key: value for key, value in state.items() if key not in model.all_tied_weights_keys}
    conversions = get_model_conversion_mapping(model)
    renamings, converters = (
        [each for each in conversions if isinstance(each, kind)] for kind in (WeightRenaming, WeightConverter)
    )
    return {
        key: (list(value.shape), *rename_source_key(key, renamings, converters, model.base_model_prefix, state))
        for key, value in revert_weight_conversion(model, untied).items()
    }


def observe(model):
    return {
        "type": model.config.model_type,
        "prefix": model.base_model_prefix,
        "keys": follow_keys(model),
        "linear": [
            name for name, each in model.named_modules() if type(each) is torch.nn.Linear or isinstance(each, Conv1D)
        ],
        "tied": dict(model.all_tied_weights_keys),
        "f32": list(model._keep_in_fp32_modules or []),
    }


def rows_of(facts):
    def form(name):
        return NUMBER.sub("#", name.removeprefix(facts["prefix"] + "."))

    def renamings(saved, loaded):
        before, after = (NUMBER.split(each.removeprefix(facts["prefix"] + "."), 1) for each in (saved, loaded))
        if len(before) == len(after) == 1:
            return [] if after[0].endswith(before[0]) else [(before[0], after[0])]
        if len(before) != len(after) or NUMBER.findall(saved)[0] != NUMBER.findall(loaded)[0]:
            return None
        same_numbers = NUMBER.findall(saved) == NUMBER.findall(loaded)
        tails = tuple("#" + (NUMBER.sub("#", each[1]) if same_numbers else each[1]) for each in (before, after))
        heads = [] if after[0].endswith(before[0]) else [(before[0] + "#", after[0] + "#")]
        return heads + ([tails] if tails[0] != tails[1] else [])

    linear, tied, rows, quantizable = set(facts["linear"]), set(facts["tied"].values()), set(), set()
    for key, (shape, loaded_key, is_converted) in facts["keys"].items():
        if len(shape) != 2 or not key.endswith(".weight") or EXPERT.search(key):
            continue
        saved, loaded = key.removesuffix(".weight"), loaded_key.removesuffix(".weight")
        pairs = renamings(saved, loaded)
        if is_converted or loaded not in linear or loaded_key in tied or pairs is None:
            if not KEPT_BY_NAME.search(saved):
                rows.add(("KEPT", form(saved)))
            continue
        rows.update(("RENAMED", *pair) for pair in pairs)
        if should_convert_module(loaded, facts["f32"]):
            quantizable.add(loaded)
    floats = linear - quantizable
    return rows | {("FLOATS", form(name)) for name in floats if not HEADS.search(name) and not EXPERT.search(name)}


def write_table(observed):
    types_of = defaultdict(set)
    for facts in observed:
        for row in rows_of(facts):
            types_of[row].add(facts["type"])
    by_types = defaultdict(list)
    for row, types in sorted(types_of.items()):
        by_types[" ".join(sorted(types))].append(row)
    source = f"transformers {transformers.__version__}"
    lines = [f"// Written by tests/peers/architectures.py from {source}. architecture.hpp explains it."]
    for types, rows in sorted(by_types.items()):
        lines.append(f'TYPES("{types}")')
        lines += [f"""  {kind}("{'", "'.join(names)}")""" for kind, *names in rows]
    TABLE.write_text("\n".join(lines) + "\n")


def observe_all():
    for name in classes():
        try:
            yield observe(build(name))
        except Exception as error:  # Some architectures need another package, or have no whole default config.
            print(f"{name} is left out: {error!r}"[:150], file=sys.stderr)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    write_table(observe_all())
