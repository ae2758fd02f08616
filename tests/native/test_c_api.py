"""The C API as a whole: its symbols, its names, its diagnostics, and its answer to bad input."""

import os
import random
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from native.declare import PRIVATE_HEADERS
from primserve.native import Engine, MemoryDesc, library, operations
from primserve.native.library import ffi, lib, text


def functions_of(header):
    return sorted(set(re.findall(r"\b(ps_\w+)\(", re.sub(r"/\*.*?\*/", "", header, flags=re.S))))


HEADER = (Path(__file__).parents[2] / "native/include/primserve.h").read_text()
FUNCTIONS = functions_of(HEADER)
LIBRARY = next(Path(library._declarations.__file__).parent.glob("libprimserve.*"))
ENGINE = Engine(2)
ROUNDS = 300
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs binutils and ELF")


def output_of(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


@on_linux
def test_the_library_exports_what_the_headers_declare_and_nothing_else():
    symbols = output_of("nm", "--dynamic", "--defined-only", LIBRARY).split()[2::3]
    private = [name for each in PRIVATE_HEADERS for name in functions_of(each.read_text())]
    assert sorted(symbols) == sorted(FUNCTIONS + private)


def test_every_function_has_a_comment():
    paragraphs = [
        each for each in HEADER.split("\n\n") if re.search(r"^\w.*\bps_\w+\(", each, re.M)
    ]
    assert [each for each in paragraphs if not each.startswith("/*")] == []


@pytest.mark.parametrize(
    ("family", "value", "name"),
    [
        ("status", 3, "invalid_arguments"),
        ("dt", 5, "s8"),
        ("fmt_kind", 4, "rnn_packed"),
        ("fmt_tag", 1, "any"),
        ("fmt_tag", lib.ps_hwio, "cdba"),
        ("fmt_tag", lib.ps_ntc, "bac"),
        ("fmt_tag", lib.ps_ldgoi, "abdec"),
        ("fmt_tag", lib.ps_nChw8c, "aBcd8b"),
        ("fmt_tag", lib.ps_OIhw8i8o, "ABcd8b8a"),
        ("prop_kind", 192, "backward_weights"),
        ("prim_kind", 16, "rnn"),
        ("alg_kind", 0x4FFF, "lbr_gru"),
        ("alg_kind", 0x106, "eltwise_clip_v2_use_dst_for_bwd"),
        ("rnn_flags", 0, "undef"),
        ("rnn_direction", 2, "bidirectional_concat"),
        ("engine_kind", 0, "any"),
        ("fpmath_mode", 4, "tf32"),
        ("scratchpad_mode", 1, "user"),
        ("cpu_isa", 0x407, "cpu_isa_avx2_vnni"),
        ("cpu_isa_hints", 1, "cpu_isa_prefer_ymm"),
        ("runtime", 512, "DPC++"),
    ],
)
def test_names(family, value, name):
    function = getattr(lib, f"ps_{family}2str")
    assert text(function(value)) == name
    assert text(function(12345)) == ("unknown" if family == "runtime" else f"unknown {family}")


PRODUCT = """
import numpy as np
from primserve.native import Engine, MemoryDesc, library, operations
{}
x, y = np.ones((2, 3, 3), "f4")
desc = MemoryDesc.of(x)
operations.matmul(Engine(), src=desc, weights=desc, dst=desc).execute(src=x, weights=x, dst=y)
"""


def run_product(folder, setup="", **variables):
    script = PRODUCT.format(setup)
    return output_of(sys.executable, "-c", script, cwd=folder, env={**os.environ, **variables})


def test_verbose_lines(tmp_path):
    info, create, run = (
        line.split(",") for line in run_product(tmp_path, PRIMSERVE_VERBOSE="2").splitlines()
    )
    assert info[:2] == ["ps_verbose", "info"]
    assert create[:4] == ["ps_verbose", "create", "matmul", f"gemm:{ENGINE.isa}"]
    assert (run[1], run[2:-1], len(run)) == ("exec", create[2:-1], 9)
    assert run_product(tmp_path, "library.lib.ps_set_verbose(0)", PRIMSERVE_VERBOSE="2") == ""


@on_linux
@pytest.mark.parametrize(
    ("setup", "variable"), [("library.lib.ps_set_jit_dump(1)", "0"), ("", "1")]
)
def test_a_dump_holds_the_tile(tmp_path, setup, variable):
    run_product(tmp_path, "library.lib.ps_set_jit_dump(0)", PRIMSERVE_JIT_DUMP="1")
    assert not list(tmp_path.iterdir())
    run_product(tmp_path, setup, PRIMSERVE_JIT_DUMP=variable)
    (dump,) = tmp_path.iterdir()
    assert dump.name == f"ps_dump_matmul_gemm_{ENGINE.isa}.0.bin"
    machine = {"x86_64": "i386:x86-64"}.get(os.uname().machine, os.uname().machine)
    code = output_of("objdump", "-D", "-b", "binary", "-m", machine, dump)
    assert len(re.findall("vfmadd|fmla|mulps", code)) >= 12
    assert "(bad)" not in code


@pytest.mark.parametrize("name", FUNCTIONS)
def test_null_arguments(name):
    function = getattr(lib, name)
    kinds = ffi.typeof(function)
    result = function(*(ffi.NULL if each.kind == "pointer" else 0 for each in kinds.args))
    if kinds.result.cname == "ps_status_t":
        is_harmless = name.endswith("destroy") or name.startswith("ps_set_")
        assert result == (lib.ps_success if is_harmless else lib.ps_invalid_arguments)
    elif kinds.result.kind == "primitive":
        assert result == 0


def sound_objects():
    """An argument of each handle type, and ones for numbers."""
    desc = MemoryDesc.strided("f32", [1])
    primitive = operations.reorder(ENGINE, src=desc, dst=desc)
    memory = desc.on(ENGINE)
    return {
        "char *": ffi.new("char[]", b"N"),
        "int *": ffi.new("int[]", [1] * 12),
        "float *": ffi.new("float[]", [1] * 12),
        "ps_memory_desc_t *": desc.pointer,
        "struct ps_engine *": Engine(1).handle,
        "struct ps_primitive_desc *": memory,
        "struct ps_primitive_desc * *": ffi.new("ps_primitive_desc_t[]", [memory]),
        "struct ps_primitive *": primitive.handle,
        "struct ps_primitive_attr *": library.create(
            "primitive_attr", lib.ps_primitive_attr_create
        ),
        "struct ps_post_ops *": library.create("post_ops", lib.ps_post_ops_create),
        "struct ps_stream *": library.create("stream", lib.ps_stream_create, lib.ps_eager),
        "struct ps_plan *": library.create("plan", lib.ps_plan_create, 0, ffi.NULL, 0, ffi.NULL),
        "struct ps_primitive_desc_iterator *": library.create(
            "primitive_desc_iterator", lib.ps_primitive_desc_iterator_create_from, primitive.desc
        ),
    }


@pytest.mark.parametrize("name", [each for each in FUNCTIONS if not each.endswith("destroy")])
def test_one_null_argument_among_others(name):
    function = getattr(lib, name)
    kinds = ffi.typeof(function)
    for missing in (index for index, kind in enumerate(kinds.args) if kind.kind == "pointer"):
        objects, blocks = sound_objects(), [ffi.new("int64_t[2048]") for _ in kinds.args]
        arguments = [
            objects.get(kind.cname, ffi.cast(kind, block)) if kind.kind == "pointer" else 1
            for kind, block in zip(kinds.args, blocks, strict=True)
        ]
        if name.startswith("ps_gemm"):
            arguments[2] = b"F"
        arguments[missing] = ffi.NULL
        result = function(*arguments)
        if kinds.result.cname == "ps_status_t":
            # Only a GEMM needs all its arguments, and nothing does without its first.
            may_be_optional = missing > 0 and "gemm" not in name
            assert result == lib.ps_invalid_arguments or may_be_optional, missing


def random_argument(kind, algorithms, shapes, choose):
    """Plausible more often than not, so that some calls get through."""
    odd = choose(range(25)) == 0
    if kind.kind == "pointer" and odd:
        return ffi.NULL
    match kind.cname:
        case "ps_memory_desc_t *":
            dtype = choose(["f32"] * 12 + ["s8", "s32"])
            shape = choose(shapes[:1] * 6 + shapes)
            blocked = {3: "nCw8c", 4: choose(["nChw8c", "OIhw4i16o4i"]), 5: "nCdhw16c"}
            layout = choose([None, None, "any", blocked.get(len(shape))])
            desc = (
                MemoryDesc.named(dtype, shape, layout)
                if layout
                else MemoryDesc.strided(dtype, shape)
            )
            return desc.pointer
        case "int *":
            values = choose([[0], [1], [1], [1], [0, 1, 2], [-1, 0, 1, 2**31 - 1]])
            return ffi.new("int[]", [choose(values) for _ in range(12)])
        case "float *":
            return ffi.new("float[]", [choose([1, 1, 1, 2, 0, -1, 1e30, np.nan])] * 12)
        case "ps_rnn_cell_desc_t *":
            return ffi.new(kind, [choose(algorithms), lib.ps_eltwise_tanh])
        case "ps_weight_blocks_t *":
            return ffi.new(kind, [choose([4, 8, 0, -1]), choose([16, 32, 0, 2**31 - 16]), 1, 1])
        case "ps_alg_kind_t":
            return 12345 if odd else choose(algorithms)
        case "ps_prop_kind_t":
            return choose([64, 64, 96, 96, 128, 160, 7])
        case "float":
            return choose([1, 0.5, 0, -1, np.nan])
        case "int":
            return choose([0, 1, 1, 2, 3, -1, 2**31 - 1])
        case "ps_padding_kind_t":
            return int(odd)
    return choose([0, 0, 1, 2, 3, 4, 255])


def run_on_zeros(desc):
    """Returns the status of an execution, or None if it would need much memory."""
    count = {
        side: lib.ps_primitive_desc_query_s32(desc, getattr(lib, f"ps_query_num_of_{side}s_s32"), 0)
        for side in ("input", "output")
    }
    memories, blocks = {"input": [], "output": []}, []
    for side, index in [(s, i) for s in count for i in range(count[s])]:
        each = lib.ps_primitive_desc_query_pd(desc, getattr(lib, f"ps_query_{side}_pd"), index)
        size = lib.ps_memory_primitive_desc_get_size(each)
        if size > 1 << 20:
            return None
        blocks.append(ffi.new("char[]", size))
        memory = library.create("primitive", lib.ps_primitive_create, each, ffi.NULL, ffi.NULL)
        library.check(lib.ps_memory_set_data_handle(memory, blocks[-1]))
        memories[side].append(memory)
    inputs = [(memory, 0) for memory in memories["input"]]
    bound = library.create("primitive", lib.ps_primitive_create, desc, inputs, memories["output"])
    stream = library.create("stream", lib.ps_stream_create, lib.ps_eager)
    return lib.ps_stream_submit(stream, 1, [bound], ffi.NULL)


@pytest.mark.parametrize(
    "name", [each for each in FUNCTIONS if re.search(r"(?<!memory)(?<!cell)_desc_init", each)]
)
def test_random_descriptors_are_refused_or_run(name):
    function, choose = getattr(lib, name), random.Random(name).choice
    op_type, *kinds = ffi.typeof(function).args
    named = [each for info in ENGINE.primitives() if info.kind in name for each in info.algorithms]
    algorithms = [library.constant(each) for each in named] or [0]
    for _ in range(ROUNDS):
        sizes = choose([[1], [2], [1, 2, 3], [0, 1, 2]])
        ranks = [choose(range(1, 7)) for _ in range(2)] + [1]
        shapes = [[choose(sizes) for _ in range(rank)] for rank in [ranks[0], *ranks]]
        arguments = [random_argument(kind, algorithms, shapes, choose) for kind in kinds]
        op, desc = ffi.new(op_type), ffi.new("ps_primitive_desc_t *")
        status = function(op, *arguments)
        status = status or lib.ps_primitive_desc_create(desc, op, ENGINE.handle, ffi.NULL)
        status = status or run_on_zeros(ffi.gc(desc[0], lib.ps_primitive_desc_destroy))
        expected = (None, lib.ps_success, lib.ps_invalid_arguments, lib.ps_unimplemented)
        assert status in expected, text(lib.ps_last_error())
