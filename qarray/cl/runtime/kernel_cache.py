"""Keeps compiled kernels between processes, and never shows a driver one that is damaged.

A process that dies while compiling, or a full disk, leaves a broken file, and drivers crash on such files.
"""

from __future__ import annotations

import contextlib
import glob
import json
import os
import shutil
import zlib
from collections.abc import Callable
from typing import Any

import pyopencl as cl

from ..codegen.writer import Program
from ..drivers import folders, host, installed, records
from ..drivers.hardware import Hardware
from ..drivers.trial_child import ONE_ITEM
from .team import Compiled


def kernel(
    context: Any, hardware: Hardware, program: Program, options: list[str], finish: Callable[[Any], None], direct: bool
) -> Any:
    """`finish` completes the kernel's compilation. With `direct` the result is `Compiled`, if PoCL kept its file."""
    handle, flags = hardware.handle, os.environ.get("POCL_EXTRA_BUILD_FLAGS")
    record = "kernel-" + installed.digest(
        hardware.label, handle.version, hardware.target, host.description(), flags, options, program[:2]
    )

    def build(source: str) -> Any:
        return cl.Program(context, source).build(options, cache_dir=False)

    if "pocl" in hardware.features:
        return _sealed(record, program, build, finish, direct)
    if hardware.features & {"nvidia", "oclgrind"}:  # NVIDIA's own cache checks its files
        built = build(program.source)
        if program.rewrite is not None:
            built = cl.Program(context, [handle], [program.rewrite(built.binaries[0])]).build()
    else:
        built = None
        if binary := records.read(folders.own(), record):
            with contextlib.suppress(cl.Error):
                built = cl.Program(context, [handle], [binary]).build(options)
        if built is None:
            built = build(program.source)
            records.write(folders.own(), record, bytes(built.binaries[0]))
    made = cl.Kernel(built, program.kernel)
    finish(made)
    return made


def _sealed(
    record: str, program: Program, build: Callable[[str], Any], finish: Callable[[Any], None], direct: bool
) -> Any:
    """PoCL finds its cached files by their source, and trusts them.

    So each compilation gives the kernel a new name, and once it is complete the record gets that name and the files'
    checksums. A name is used again only while they hold.
    """
    cache = folders.pocl() or folders.pocl_default()
    folders.writable(cache)  # it may have been deleted since the driver started
    name, entry, checksums = json.loads(records.read(cache, record) or "[null, null, null]")
    is_whole = name is not None and _checksums(os.path.join(cache, entry)) == checksums
    if is_whole and direct and (compiled := _loaded(os.path.join(cache, entry), name)):
        return compiled
    if not is_whole:
        if name is not None:
            shutil.rmtree(os.path.join(cache, entry), ignore_errors=True)
        name = f"{program.kernel}_{os.urandom(6).hex()}"
    made = cl.Kernel(build(f"#define {program.kernel} {name}\n{program.source}"), name)
    finish(made)
    if not is_whole:
        for found in glob.glob(os.path.join("*", "*", name), root_dir=cache):
            entry = os.path.dirname(found)
            records.write(cache, record, json.dumps([name, entry, _checksums(os.path.join(cache, entry))]).encode())
    return (direct and entry and _loaded(os.path.join(cache, entry), name)) or made


def _loaded(entry: str, name: str) -> Compiled | None:
    for file in glob.glob(os.path.join(glob.escape(entry), name, ONE_ITEM, "*.so")):
        with contextlib.suppress(OSError, AttributeError):
            return Compiled(file, name)
    return None


def _checksums(entry: str) -> dict[str, int | None]:
    found: dict[str, int | None] = {}
    for name in ("program.bc", *glob.glob(os.path.join("*", "*", "*.so"), root_dir=entry)):
        found[name] = None
        with contextlib.suppress(OSError), open(os.path.join(entry, name), "rb") as file:
            found[name] = zlib.crc32(file.read())
    return found
