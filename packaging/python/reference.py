"""Writes docs/python-reference.md from the package's signatures and docstrings.

It parses the sources and imports nothing from them, so it needs neither a build nor PyTorch.
"""

import ast
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

SOURCES = Path(__file__).parent
PAGE = SOURCES.parents[1] / "docs/python-reference.md"
MODULES = (
    "kernlet", "kernlet.torch", "kernlet.torch.optim", "kernlet.torch.distributed", "kernlet.transformers",
    "kernlet.calibration", "kernlet.peft", "kernlet.ggml", "kernlet.msm", "kernlet.hdf5", "kernlet.codecs",
    "kernlet.codecs.zarr", "kernlet.codecs.numcodecs",
)  # fmt: skip
# Only other libraries call these methods. They need a docstring, but the page leaves them out.
HOOKS = {
    "compute_encoded_size", "extra_repr", "layer_like", "named_modules", "register_parameter", "settings_for",
    "validate",
}  # fmt: skip
WIDTH = 116

Definition = tuple[str, ast.stmt]  # The module, and the statement in it that defines a name.


@cache
def parsed(module: str) -> ast.Module:
    path = SOURCES.joinpath(*module.split("."))
    return ast.parse((path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text(encoding="utf-8"))


def name_of(node: ast.stmt) -> str:
    return ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else getattr(node, "name", "")


def find(module: str, name: str) -> Definition | None:
    """Follows imports within the package. Returns None for a name from another library, or a submodule."""
    for node in parsed(module).body:
        if name_of(node) == name:
            return module, node
    for each in ast.walk(parsed(module)):
        is_ours = isinstance(each, ast.ImportFrom) and each.module != module and str(each.module).startswith("kernlet")
        if is_ours and isinstance(each, ast.ImportFrom) and any(alias.name == name for alias in each.names):
            return find(str(each.module), name)
    return None


def public_names(module: str) -> list[str]:
    """Returns the module's `__all__`, or else its classes."""
    match find(module, "__all__"):
        case _, ast.Assign(value=value):
            return [name for name in ast.literal_eval(value) if f"{module}.{name}" not in MODULES]
    return [node.name for node in parsed(module).body if isinstance(node, ast.ClassDef)]


def lineage(module: str, kind: ast.ClassDef) -> Iterator[tuple[str, ast.ClassDef]]:
    """Yields the class, and then its bases within the package."""
    yield module, kind
    for base in kind.bases:
        match find(module, ast.unparse(base)):
            case str(home), ast.ClassDef() as parent:
                yield from lineage(home, parent)


def docstring(module: str, node: ast.AST, name: str) -> str:
    text: object = None
    if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
        text = ast.get_docstring(node)
    elif isinstance(node, ast.Assign):  # A constant's docstring is the string that follows it.
        body = parsed(module).body
        match body[body.index(node) + 1 :]:
            case [ast.Expr(value=ast.Constant(value=found)), *_]:
                text = found
    if not text:
        raise LookupError(f"{name} has no docstring")
    return str(text)


def prose(text: str) -> str:
    """Turns a docstring into Markdown. The items under "Args:" and "Attributes:" become a list."""
    paragraphs = []
    for paragraph in re.sub(r"docs/([\w/-]+\.md)", r"[\1](\1)", text).split("\n\n"):
        title, _, rest = paragraph.partition("\n")
        if title not in ("Args:", "Attributes:"):
            paragraphs.append(" ".join(paragraph.split()))
            continue
        items = (" ".join(item.split()).partition(": ") for item in re.split(r"\n(?= {4}\S)", rest))
        lines = [f"- `{'`, `'.join(names.split(', '))}`: {meaning}" for names, _, meaning in items]
        paragraphs += [title] * (title != "Args:") + ["\n".join(lines)]
    return "\n\n".join(paragraphs)


def parameters(module: str, function: ast.FunctionDef) -> list[str]:
    """Returns each parameter with its default, without its annotation."""

    def spelled(argument: ast.arg, default: ast.expr | None) -> str:
        match default and find(module, ast.unparse(default)):
            case _, ast.Assign(value=constant):
                default = constant
        return argument.arg if default is None else f"{argument.arg}={ast.unparse(default)}".replace("'", '"')

    given = function.args
    defaults = [None] * (len(given.args) - len(given.defaults)) + given.defaults
    found = [spelled(*each) for each in zip(given.args, defaults, strict=True) if each[0].arg not in ("self", "cls")]
    found += [f"*{given.vararg.arg}"] if given.vararg else ["*"] * bool(given.kwonlyargs)
    found += map(spelled, given.kwonlyargs, given.kw_defaults)
    return found + ([f"**{given.kwarg.arg}"] if given.kwarg else [])


def constructor(module: str, kind: ast.ClassDef) -> list[str] | None:
    """Returns the parameters of the nearest `__init__`, or the fields of a dataclass or a named tuple."""
    for home, each in lineage(module, kind):
        for node in each.body:
            if isinstance(node, ast.FunctionDef) and node.name == "__init__":
                return parameters(home, node)
    fields = [node for node in kind.body if isinstance(node, ast.AnnAssign) and "init=False" not in ast.unparse(node)]
    return [ast.unparse(each.target) + (f"={ast.unparse(each.value)}" if each.value else "") for each in fields] or None


def signature(name: str, names: list[str] | None) -> str:
    if names is None:
        return ""
    lines = [f"{name}("]
    for word in [f"{each}, " for each in names]:
        if len(lines[-1] + word) > WIDTH:
            lines[-1:] = [lines[-1].rstrip(), " " * 4]
        lines[-1] += word
    return "```python\n" + "\n".join(lines).removesuffix(", ") + ")\n```\n\n"


def members(module: str, kind: ast.ClassDef, listed: set[ast.stmt]) -> Iterator[str]:
    """Yields a list item for each public method and property, unless `listed` shows that a base class has had it."""
    seen = set()
    for home, each in lineage(module, kind):
        if each is not kind and not each.name.startswith("_") and each in listed:
            return
        for node in each.body:
            if not isinstance(node, ast.FunctionDef) or node.name.startswith("_") or node.name in seen:
                continue
            seen.add(node.name)  # A property's setter comes after its getter.
            text = " ".join(prose(docstring(home, node, f"{kind.name}.{node.name}")).split())
            is_property = "property" in map(ast.unparse, node.decorator_list)
            call = "" if is_property else f"({', '.join(parameters(home, node))})"
            if node.name not in HOOKS:
                yield f"- **`{node.name}{call}`**: {text}"


def entry(module: str, name: str, definition: Definition, public: set[ast.stmt]) -> str:
    home, node = definition
    text = prose(docstring(home, node, f"{module}.{name}"))
    if isinstance(node, ast.FunctionDef):
        text = signature(name, parameters(home, node)) + text
    elif isinstance(node, ast.ClassDef):
        text = signature(name, constructor(home, node)) + text
        if items := list(members(home, node, public)):
            text += "\n\nMethods and properties:\n\n" + "\n".join(items)
    return f"### {module}.{name}\n\n{text}"


def anchor(title: str) -> str:
    return title.replace(".", "").lower()


def section(module: str) -> tuple[str, str]:
    """Returns the module's row in the table of contents, and its text."""
    definitions = {}
    for name in sorted(public_names(module), key=lambda name: (name[0].isupper(), name.endswith("Error"), name)):
        if (definition := find(module, name)) is None:
            raise LookupError(f"{module}.{name} is not defined")
        definitions[name] = definition
    public = {node for _, node in definitions.values()}
    links = ", ".join(f"[{name}](#{anchor(f'{module}.{name}')})" for name in definitions)
    entries = [entry(module, name, definition, public) for name, definition in definitions.items()]
    text = "\n\n".join([f"## {module}", prose(docstring(module, parsed(module), module)), *entries])
    return f"| [{module}](#{anchor(module)}) | {links} |", text


def page() -> str:
    """Returns the page. Raises LookupError if a public name has no docstring."""
    rows, texts = zip(*map(section, MODULES), strict=True)
    head = "# Python reference\n\n<!-- packaging/python/reference.py makes this page from the docstrings. -->"
    return "\n\n".join([head, "\n".join(["| module | names |", "|---|---|", *rows]), *texts]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
