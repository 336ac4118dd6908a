"""The files that make up one checkpoint: those of a folder, or the other shards beside one."""

from __future__ import annotations

import errno
import os
import re
from pathlib import Path
from typing import Any

from . import safetensors
from .entries import Contents

_SHARD = re.compile(r"(.*)-(\d{5,})-of-(\d{5,})(\.\w+)", re.DOTALL)
_INDEX = ".safetensors.index.json"


def json_file(path: Path) -> dict[str, Any]:
    """In UTF-8, -16 or -32, with or without a byte order mark."""
    return safetensors.json_object(path.read_bytes(), path.name)


def in_folder(name: str) -> list[str]:
    """Those that its index lists, or else its one safetensors or GGUF file, or set of shards."""
    files = sorted(path for path in Path(name).iterdir() if not path.name.startswith(".") and not path.is_dir())
    found = [path for path in files if path.name.endswith(_INDEX)]
    for suffix in (".safetensors", ".gguf"):
        by_set = {_SHARD.sub(r"\1\3\4", path.name): path for path in files[::-1] if path.suffix.lower() == suffix}
        found = found or sorted(by_set.values())
    if not found:
        raise IsADirectoryError(errno.EISDIR, "Is a directory, with no safetensors or GGUF file in it", name)
    usual = [path for path in found if path.name in ("model.safetensors", f"model{_INDEX}")]
    if len(found := usual or found) > 1:
        raise ValueError(f"it holds several checkpoints; name one of {', '.join(path.name for path in found[:8])}")
    return beside(str(found[0]))


def is_index(name: str) -> bool:
    return name.endswith(_INDEX)


def beside(name: str) -> list[str]:
    """All the shards, in order, given one of them or their index."""
    path = Path(name)
    if is_index(name):
        listed = json_file(path).get("weight_map")
        if not isinstance(listed, dict) or not listed or not all(isinstance(x, str) for x in listed.values()):
            raise ValueError(f"{path.name} has no weight_map of tensors to files")
        names = sorted(set(listed.values()))
        if strays := [x for x in names if os.path.basename(x) != x]:
            raise ValueError(f"{path.name} lists {strays[0]!r}, which is not beside it")
    elif (parts := _SHARD.fullmatch(path.name)) is None or not 0 < int(parts[2]) <= int(parts[3]) < 100_000:
        return [name]
    else:
        names = [f"{parts[1]}-{i + 1:0{len(parts[2])}}-of-{parts[3]}{parts[4]}" for i in range(int(parts[3]))]
    if missing := [x for x in names if not path.with_name(x).exists()]:
        raise ValueError(f"its shard {missing[0]} is missing" + f", and {len(missing) - 1} more" * (len(missing) > 1))
    return [str(path.with_name(x)) for x in names]


def count_of(contents: Contents) -> int:
    """Of the shards that a GGUF file says it is one of."""
    count = contents.metadata.get("split.count", 1) if contents.format.startswith("GGUF") else 1
    return int(count) if hasattr(count, "__index__") else 1


def joined(shards: list[Contents]) -> Contents:
    first, entries = shards[0], dict[str, Any]()
    if (count := max(map(count_of, shards))) > 1:
        if len(shards) != count:
            raise ValueError(
                f"it is one of {count} shards, and others are found only by names like NAME-00002-of-{count:05}.gguf"
            )
        if [shard.metadata.get("split.no", i) for i, shard in enumerate(shards)] != list(range(count)):
            raise ValueError("its shards' own numbers do not agree with their names")
    if len(shards) == 1:
        return first
    for shard in shards:
        if repeated := entries.keys() & shard.entries.keys():
            raise ValueError(f"tensor {min(repeated)!r} is in two of its shards")
        entries |= shard.entries
    if (claimed := first.metadata.get("split.tensors.count", len(entries))) != len(entries) and count > 1:
        raise ValueError(f"its shards have {len(entries):,} tensors, and should have {claimed}")
    metadata = {key: x for shard in shards[::-1] for key, x in shard.metadata.items() if not key.startswith("split.")}
    return Contents(first.format, entries, False, metadata, tuple(note for shard in shards for note in shard.notes))
