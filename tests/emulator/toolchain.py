"""Builds kernel files and the runtime with g++, into a disk cache that concurrent processes share."""

import functools
import hashlib
import re
import subprocess
import tempfile
from pathlib import Path

from filelock import FileLock

from gpupool.cuda import compiler

HERE = Path(__file__).resolve().parent

_COMMON_FLAGS = ("-std=c++17", "-pipe", "-shared", "-fPIC", "-fno-plt", "-fno-strict-aliasing", "-I.")
_RUNTIME_FLAGS = (
    *_COMMON_FLAGS,
    "-O2",
    "-fno-semantic-interposition",
    "-U_FORTIFY_SOURCE",  # a fortified longjmp refuses to change stacks
)
_KERNEL_FLAGS = (
    *_COMMON_FLAGS,
    # Unoptimised code builds several times as fast, and keeps every access that the source makes.
    *("-O0", "-w", "-fmax-errors=5", "-fno-exceptions", "-fno-rtti", "-fno-builtin", "-fvisibility=hidden"),
    *("-gdwarf-4", "-g1"),  # with version 5, addr2line takes a #line's file for the standard input
    *("-nostdlib", "-fno-use-linker-plugin", "-Wl,-z,norelro,-z,noseparate-code,--wrap=memcpy,--wrap=memset"),
    *("-fsanitize=kernel-address,alignment,bounds-strict,return,shift-exponent", "-ftrivial-auto-var-init=pattern"),
    *("--param=asan-instrumentation-with-call-threshold=0", "--param=asan-stack=0", "--param=asan-globals=0"),
)

_ARGUMENTS = r"\(((?:[^()]|\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\))*)\)"  # in brackets, nested up to four deep
_LAUNCH_BOUNDS = re.compile(rf"\b__launch_bounds__\s*{_ARGUMENTS}")
_KERNEL_HEAD = re.compile(r'extern\s*"C"[^;{}]*?\b__global__\b[^;{]*')


class BuildError(compiler.CompileError):
    """g++ refused a kernel."""


def library_path(source, constants, target):
    """Stands in for `compiler.cubin_path`: the same specialisation, as a shared library for the runtime."""
    architecture = re.fullmatch(r"sm_(\d+)(a?)", target)
    lines = ['#include "include/cuda.h"', f"#define __CUDA_ARCH__ {architecture[1]}0"]
    if architecture[2]:
        lines.append(f"#define __CUDA_ARCH_FEAT_SM{architecture[1]}_ALL 1")
    unit = "\n".join([*lines, compiler.translation_unit(source, constants)])
    return _cached(Path(source).stem, unit, _build_kernels)


def runtime_path():
    """Every file in runtime/, as one library."""
    unit = "".join(f'#include "runtime/{path.name}"\n' for path in sorted(HERE.glob("runtime/*.cpp")))
    return _cached("runtime", unit, _build_runtime)


def source_lines(library, offsets):
    """The lines of .cu and .cuh files that hexadecimal offsets into a library came from."""
    if not offsets:
        return []
    lines = subprocess.run(["addr2line", "-se", library, *offsets], capture_output=True, text=True).stdout
    return re.findall(r"\S+\.cuh?:\d+", lines)


def _read_header(name):
    """The emulator's own file of that name, or else the kernels'."""
    if (HERE / name).is_file():
        return (HERE / name).read_text()
    text = compiler.read_kernel_file(name)
    if re.search(r"\basm\s*(volatile\s*)?\(", text):
        raise BuildError(f"kernels/{name} holds asm, and has no twin at tests/emulator/{name}")
    return text


@functools.cache
def _recipe():
    """What decides a library beside its sources."""
    return Path(__file__).read_text()


def _cached(stem, unit, build):
    headers = compiler.included_headers(unit, _read_header)
    key = hashlib.sha256(repr((unit, headers, _recipe())).encode()).hexdigest()[:24]
    folder = compiler.cache_folder() / "emulator"
    library = folder / f"{stem}-{key}.so"
    if library.exists():
        return library
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(library.with_suffix(".lock")), tempfile.TemporaryDirectory(dir=folder) as work:
        if not library.exists():
            for name, text in headers.items():  # copies, so that what is built is what was hashed
                Path(work, name).parent.mkdir(parents=True, exist_ok=True)
                Path(work, name).write_text(text)
            build(unit, work)
            Path(work, "library").replace(library)
    return library


def _run_compiler(text, folder, *arguments):
    done = subprocess.run(["g++", *arguments], input=text, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise BuildError(done.stderr)
    return done.stdout


def _build_runtime(unit, folder):
    _run_compiler(unit, folder, *_RUNTIME_FLAGS, "-xc++", "-", "-o", "library")


def _build_kernels(unit, folder):
    expanded = _run_compiler(unit, folder, *_COMMON_FLAGS, "-E", "-xc++", "-")
    text = _without_launch_attributes(expanded) + _exports(expanded)
    _run_compiler(text, folder, *_KERNEL_FLAGS, "-xc++-cpp-output", "-", "-o", "library", "-lgcc")


def _without_launch_attributes(text):
    return _LAUNCH_BOUNDS.sub(lambda bounds: "\n" * bounds[0].count("\n"), text).replace("__global__", "")


def _exports(expanded):
    """C++ that exports an `emu::Entry` for each `extern "C"` kernel that the preprocessor left."""
    export = 'extern "C" [[gnu::visibility("default")]]'
    heads = _KERNEL_HEAD.findall(re.sub(r"(?m)^# \d+ .*", "", expanded))
    lines = ['\n# 1 "exports"', f"{export} const int emu_kernel_count = {len(heads)};"]
    if "thread_local" in expanded:
        lines.append(f"{export} thread_local char emu_static_shared[0] = {{}};")
    for head in heads:
        bounds = _LAUNCH_BOUNDS.search(head)
        name = re.search(r"(?!__attribute__|aligned)\b(\w+)\s*\(", _LAUNCH_BOUNDS.sub("", head))[1]
        limit = f"emu::launch_bounds({bounds[1] if bounds else ''})"
        lines.append(f"{export} const emu::Entry emu_entry_{name} = {{[] {{ emu::call({name}); }}, {limit}}};")
    return "\n".join(lines) + "\n"
