"""The driver's table, the hooks, the constants and the structures agree with cuda.h."""

import functools
import re
from pathlib import Path

import pytest

from support import ROOT
from support.hook_table import entries, gated, gated_only, hooks, submissions
from support.processes import output_of, run
from support.programs import SOURCES
from support.toolkit import cuda_include

SYS = (ROOT / "crates/cuda/src/sys.rs").read_text()

C_TYPES = {
    "c_char": "char",
    "c_int": "int",
    "c_uint": "unsigned",
    "c_void": "Opaque",
    "Ptr": "Opaque *",
    "u8": "uint8_t",
    "u16": "uint16_t",
    "u32": "uint32_t",
    "u64": "uint64_t",
    "usize": "size_t",
}
LEADING = {"CUmemPoolProps", "CUlaunchConfig", "CUgraphNodeParams", "CUDA_KERNEL_NODE_PARAMS_v2"}
C_FIELDS = {"type_": "type", "dimensions": "gridDimX"} | {
    flag: f"allocFlags.{flag}"
    for flag in ("compressionType", "gpuDirectRDMACapable", "usage", "reserved")
}
# These are compared only where the header is new enough to have them.
AFTER_CUDA_13_0 = ("cuStreamBeginRecaptureToGraph", "cuStreamBeginCaptureToCig")
AFTER_CUDA_13_0 += ("cuStreamEndCaptureToCig", "cuLaunchHostFunc_v2", "cuFabricCpyBatchAsync")
AFTER_CUDA_13_0 += ("cuMemcpyWithAttributesAsync", "cuMemcpy3DWithAttributesAsync")
AFTER_CUDA_13_0 += ("cuMulticastBindAddr_v2", "cuLogicalEndpointBindAddr", "cuMemGetLocationInfo")
AFTER_CUDA_13_0 += ("cuGraphAddNode_v3", "cuGraphNodeSetParams_v2", "cuTensorMapSetAllocationClass")


def c_type(rust):
    if pointer := re.fullmatch(r"\*(?:mut|const) (.+)", rust):
        return f"{c_type(pointer[1])} *"
    if array := re.fullmatch(r"\[(\w+); (\d+)\]", rust):
        return f"std::remove_cv_t<{c_type(array[1])}[{array[2]}]>"
    return f"Leading<{rust}>" if rust in LEADING else C_TYPES.get(rust, rust)


def c_field(structure, field):
    return field if structure == "CUipcMemHandle" else C_FIELDS.get(field, field)


def same_call(name, arguments):
    types = [c_type(each.split(": ")[-1]) for each in arguments.split(", ") if each]
    return f"same_call((CUresult (*)({', '.join(types)}))nullptr, {name})"


@functools.cache
def declared():
    """The parameters of every call in cuda.h, by the name that the driver exports."""
    command = ["cc", "-E", "-P", "-D__CUDA_API_VERSION_INTERNAL", cuda_include() / "cuda.h"]
    return dict(re.findall(r"CUresult\s+(cu\w+)\s*\(([^;]*)\);", output_of(command)))


def is_too_new(name):
    return name not in declared() and name.removesuffix("_ptsz") in AFTER_CUDA_13_0


@pytest.fixture
def disagreements(tmp_path):
    def compile_them(claims, declarations=()):
        lines = ['#include "signatures.hpp"', *declarations]
        lines += [f'static_assert({claim}, "{name}");' for name, claim in claims]
        (tmp_path / "claims.cpp").write_text("\n".join(lines))
        flags = ["-std=c++17", "-fsyntax-only", "-w", f"-I{SOURCES}", f"-I{cuda_include()}"]
        outcome = run(["c++", *flags, tmp_path / "claims.cpp"])
        errors = re.findall(r"error: (.*)", outcome.stderr)
        assert bool(errors) == bool(outcome.status), outcome.stderr
        return errors

    if "#define CUDA_VERSION 12" in (cuda_include() / "cuda.h").read_text():
        pytest.skip("cuda.h is older than some of the calls")
    return compile_them


def test_the_table(disagreements):
    lines = entries(re.sub(r",\n {8}", ", ", SYS), "table! {")
    calls = [re.fullmatch(r"(\w+)\((.*)\);", line).groups() for line in lines]
    assert calls and disagreements((call[0], same_call(*call)) for call in calls) == []


def test_the_hooks(disagreements):
    claims = [(name, same_call(name, it)) for name, it in hooks().items() if not is_too_new(name)]
    assert claims and disagreements(claims) == []


def test_the_submissions(disagreements):
    known = {name: at for name, at in submissions().items() if not is_too_new(name)}
    claims = [(name, f"is_submission({at}, {name})") for name, at in known.items()]
    assert claims and disagreements(claims) == []


def test_the_calls_that_are_only_gated(disagreements):
    known = {name: words for name, words in gated_only().items() if not is_too_new(name)}
    claims = [(name, f"fits_words({words}, {name})") for name, words in known.items()]
    assert claims and disagreements(claims) == []


def test_every_call_is_gated_or_listed_as_harmless():
    text = (Path(__file__).parent / "ungated_calls.txt").read_text()
    listed = set(re.sub(r"#.*", "", text).split())
    assert not listed & gated()
    ungated = {re.sub(r"_pt(sz|ds)$", "", name) for name in declared().keys() - gated()}
    assert "cuStreamSynchronize" in ungated and ungated - listed == set()


def test_the_constants(disagreements):
    constants = re.findall(r"pub const (CU\w+): \w+ = (.*);", SYS)
    handles = [(name, value) for name, value in constants if re.match("CU_STREAM_(LEG|PER)", name)]
    claims = [(name, f"{name} == {value}") for name, value in set(constants) - set(handles)]
    assert claims and disagreements(claims) == []
    # A handle is no constant to C++.
    header = (cuda_include() / "cuda.h").read_text()
    assert handles
    assert all(re.search(rf"{name} +\(\(CUstream\)0x{value}\)", header) for name, value in handles)


def test_the_structures_and_the_names_for_types(disagreements):
    claims, declarations = [], []
    for name, rust in re.findall(r"pub type (\w+) = (.*);", SYS):
        claims.append((name, f"matches<{c_type(rust)}, {name}>()"))
    for name, body in re.findall(r"pub struct (CU\w+) \{(.*?)\}", SYS, re.S):
        fields = re.findall(r"pub (\w+): (.*),", body)
        members = "".join(f"{c_type(rust)} {field};" for field, rust in fields)
        declarations.append(f"struct Our{name} {{{members}}};")
        for field, _ in fields:
            theirs = f"offsetof({name}, {c_field(name, field)})"
            claims.append((f"{name}.{field}", f"offsetof(Our{name}, {field}) == {theirs}"))
        if name not in LEADING:
            claims.append((name, f"sizeof(Our{name}) == sizeof({name})"))
    assert declarations and disagreements(claims, declarations) == []


def test_the_structures_that_are_read_as_words(disagreements):
    source = (ROOT / "crates/preload/src/hooks/operands.rs").read_text()
    sizes = dict(re.findall(r"pub const (\w+)_BYTES: usize = (\d+);", source))
    sizes["CUstreamBatchMemOpParams"] = sizes.pop("CU_STREAM_BATCH_MEM_OP_PARAMS")
    sizes["CUmemDecompressParams"] = sizes.pop("CU_MEM_DECOMPRESS_PARAMS")
    claims = [(name, f"sizeof({name}) == {size}") for name, size in sizes.items()]
    offsets = {"graph.graph": 0, "graph.ownership": 8}
    offsets |= {"memcpy.copyParams": 16, "memset.dst": 0, "kernel.extra": 48, "kernel.kern": 56}
    offsets |= {"conditional.size": 12, "conditional.phGraph_out": 16}
    at = "offsetof(CUgraphNodeParams, {})".format
    claims += [(it, f"{at(it)} == {at('reserved1')} + {n}") for it, n in offsets.items()]
    claims += [("dst", "offsetof(CUDA_MEMSET_NODE_PARAMS, dst) == 0")]
    assert disagreements(claims) == []


def test_a_wrong_signature_is_found(disagreements):
    wrong = ["*mut u64, c_uint, CUstream", "*mut u32, usize, CUstream", "*mut u64, usize"]
    wrong += ["*mut u64, CUstream, usize", "*mut u64, usize, CUevent"]
    claims = [(each, same_call("cuMemAllocAsync", each)) for each in wrong]
    assert len(disagreements(claims)) == len(wrong)


def test_a_wrong_submission_is_found(disagreements):
    wrong = [(0, "cuEventRecord"), (-1, "cuEventRecord"), (3, "cuMemsetD8_v2")]
    wrong += [(8, "cuLaunchKernel"), (-1, "cuTexRefSetMipmapLevelBias"), (-1, "cuIpcOpenMemHandle")]
    claims = [(name, f"is_submission({at}, {name})") for at, name in wrong]
    errors = disagreements(claims)
    assert len(errors) == len(wrong) and all("static assertion failed" in it for it in errors)
