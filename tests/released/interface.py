"""Lists the interface that the user docs show. Run as a module, it adds to interface.txt.

Those docs are the manual, the C header, the commands' help and the server's OpenAPI document.
What a caller must give shares a line with its name, and each optional thing has a line of its own.
So a compatible change only ever adds lines.
"""

import dataclasses
import inspect
import json
import re
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import cffi
import typer

import primserve
import primserve.formats.onnx
from native.declare import declarations
from primserve import native
from primserve.api import create_app
from primserve.api.grpc.messages import METHODS
from primserve.cli import app
from primserve.formats.network_schema import Network
from primserve.formats.onnx.node import CONVERTERS
from primserve.graph.op import REGISTRY
from primserve.ledger import ledger
from primserve.native.library import lib

RECORD = Path(__file__).with_name("interface.txt")
ROOT = Path(__file__).parents[2]
HEADER = ROOT / "native/include/primserve.h"
OPERATIONS = native.operations.__name__


def c_names():
    text = re.sub(r"/\*.*?\*/", "", declarations(HEADER.read_text()), flags=re.DOTALL)
    ffi = cffi.FFI()
    ffi.cdef(text)
    for name in sorted(set(dir(lib)) & set(re.findall(r"\w+", text))):
        # Looking a function up proves that the library exports it. A `_last` only counts the rest.
        if isinstance(value := getattr(lib, name), int) and not name.endswith("_last"):
            yield f"{name} = {value}"
    prototypes = re.findall(r"(?<=;)([\w\s*]+)\(([^)]*)\)(?=;)", re.sub("#.*", "", text))
    for head, parameters in prototypes:
        unnamed = re.sub(r"(?<=[\w*])(\s+|(?<=\*))\w+(?=\s*(\[\w*\])?(,|$))", "", parameters)
        result, name = re.fullmatch(r"\s*(.*?)\s*(\w+)", head, re.DOTALL).groups()
        yield " ".join(f"{name}({unnamed.strip()}) -> {result}".split())
    for name in ffi.list_types()[0]:
        yield name
        for index, (field, of) in enumerate(getattr(ffi.typeof(name), "fields", None) or ()):
            yield f"{name} field {index} {field}: {of.type.cname}"


def _shown_in(page):
    """The identifiers in a page's code spans and examples."""
    text = (ROOT / "docs" / page).read_text()
    code = re.findall(r"```(?s:.*?)```|`[^`]*`", text)
    return set(re.findall(r"[A-Za-z_]\w*", " ".join(code)))


def _function(name, function, shown=None):
    """Its parameters, or only those in `shown`."""
    required, bound = [], ("self", "cls")
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name not in bound]
    for index, each in enumerate(parameters):
        hidden = shown is not None and each.name not in shown
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{name} takes {each.kind.description} arguments"
        elif each.default is not each.empty:
            place = "keyword" if each.kind is each.KEYWORD_ONLY else f"argument {index}"
            yield from () if hidden else [f"{name} {place} {each.name}={each.default!r}"]
        elif each.kind is each.KEYWORD_ONLY:
            required.append(f"{each.name}=")
        else:
            required.append("_" if hidden else each.name)
    yield f"{name}({', '.join(required)})"


def _class(name, kind, shown):
    yield name
    if issubclass(kind, Exception):
        yield from (f"{name} is {base.__name__}" for base in kind.__mro__[1:-2])
    elif kind in _MADE_BY_THE_CALLER:
        yield from _function(name, kind, shown)
    ours = [each for each in kind.__mro__ if each.__module__.startswith("primserve.")]
    source = "".join(map(inspect.getsource, ours))
    declared = [key for each in ours for key in (*vars(each), *inspect.get_annotations(each))]
    assigned = re.findall(r"self\.(\w+)(?=(?:, self\.\w+)*(?::[^=\n]+)? = )", source)
    for member in {*declared, *assigned} & shown:
        if inspect.isfunction(value := getattr(kind, member, None)) or inspect.ismethod(value):
            yield from _function(f"{name}.{member}", value, shown)
        else:
            yield f"{name}.{member}"


# The manual shows no other constructor.
_MADE_BY_THE_CALLER = (
    native.Attributes,
    native.Engine,
    native.Memory,
    native.PostOp,
    native.Stream,
)


def python_names():
    # Read and not imported, since Ray is optional.
    adapter = find_spec("primserve.ray_serve").origin
    if "\ndef build(" in Path(adapter).read_text():
        yield "primserve.ray_serve.build"
    yield from _function("primserve.api.create_app", create_app)
    for module, pages in (primserve, ["models.md", "tasks.md"]), (native, ["library.md"]):
        shown = set().union(*map(_shown_in, pages))
        for member in shown.intersection(module.__all__):
            name, value = f"{module.__name__}.{member}", getattr(module, member)
            if inspect.isclass(value):
                yield from _class(name, value, shown)
            elif inspect.isfunction(inspect.unwrap(value)):
                yield from _function(name, value, shown)
            else:
                yield name
    # The manual promises these all together, as `operations.*`.
    for member, value in vars(native.operations).items():
        if member[0] != "_" and getattr(value, "__module__", "").startswith(OPERATIONS):
            yield from _function(f"{OPERATIONS}.{member}", value)


def commands():
    root = typer.main.get_command(app)
    for name, command in {"": root, **root.commands}.items():
        name, required = f"primserve {name}".strip(), []
        for each in command.params:
            flags = each.opts if each.param_type_name == "option" else [each.name.upper()]
            if each.required:
                required.append("|".join(flags))
                continue
            default = "" if each.default is None else f" = {each.default}"
            yield from (f"{name} [{flag}{default}]" for flag in flags)
            if each.envvar:
                yield f"{name} reads {each.envvar}"
        yield " ".join([name, *required])


def routes():
    with patch.object(ledger, "budget", ledger.budget):  # which a server sets for its process
        document = create_app().openapi()
    yield from ("GET /", "GET /docs", "GET /openapi.json")
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            yield (route := f"{method.upper()} {path}")
            for each in operation.get("parameters", ()):
                if each["in"] != "path":
                    yield f"{route} takes {each['name']}"
            reply = re.search(r"schemas/(\w+)", json.dumps(operation["responses"].get("200")))
            fields = document["components"]["schemas"][reply[1]]["properties"] if reply else ()
            yield from (f"{route} gives {field}" for field in fields)
    yield from (f"gRPC {call}" for _, call in METHODS)


def network_format():
    yield from (f"key {key}" for key in Network.model_fields)
    yield from (f"type {dtype}" for dtype in native.DTYPES)
    for name, op in REGISTRY.items():
        defaults = {each.name: each.default for each in dataclasses.fields(op)}
        required = sorted(key for key, value in defaults.items() if value is dataclasses.MISSING)
        yield f"op {name}({', '.join(required)})"
        for key in defaults.keys() - required:
            yield f"op {name} attribute {key}={json.dumps(defaults[key])}"


def offered():
    parts = {
        "c": c_names(),
        "command": commands(),
        "network": network_format(),
        "onnx": CONVERTERS,
        "python": python_names(),
        "route": routes(),
    }
    return {f"{part} {line}" for part, lines in parts.items() for line in lines}


def recorded():
    return set(RECORD.read_text().splitlines())


if __name__ == "__main__":
    RECORD.write_text("".join(f"{line}\n" for line in sorted(recorded() | offered())))
