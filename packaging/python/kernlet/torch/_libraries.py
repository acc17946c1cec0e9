"""Tells PEFT and transformers of kernlet's layers. They take seconds to import, so only once the program has."""

import sys
from importlib import import_module

# A module of theirs, a class that it has once it is wholly imported, and the module of ours that extends it.
_EXTENSIONS = (
    ("peft", "PeftModel", "kernlet.peft"),
    ("transformers.modeling_utils", "PreTrainedModel", "kernlet._pretrained"),
)


def register_with_libraries() -> None:
    for theirs, kind, ours in _EXTENSIONS:
        if ours not in sys.modules and hasattr(sys.modules.get(theirs), kind):
            import_module(ours)
