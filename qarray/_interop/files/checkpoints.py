"""Finds the layers that a safetensors checkpoint spreads over several tensors, and says what it could not join.

A layer is joined only if its layout accounts for every tensor beside its codes. Whatever is left is then searched for
signs of quantization, so that a layout that nobody has taught qarray is reported too.
"""

from __future__ import annotations

import bisect
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from . import layouts, shards
from .entries import Contents, Entry, blaming
from .layouts import Config, UnknownError

_METHODS = (None, "gptq", "awq", "compressed-tensors", "fp8", "fbgemm_fp8", "bitsandbytes", "mxfp4", "modelopt")
_CODES = re.compile(r"u?int(8|16|32)|float[48]_e[^8].*")
_PARAMETER = re.compile(r"scale|absmax|scb|zero|quant|bitmask|codebook", re.IGNORECASE)
# What may lie beside a weight without changing its values.
_UNRELATED = re.compile(r"bias$|input|output|activation|act_scale|^[qkv]_(scale|zero_point)")
_WEIGHTS = ("weight", "qweight", "weight_packed")
_SYNONYMS = dict.fromkeys(("weight_scale_inv", "weight_scales", "scale", "scale_inv", "scale_weight"), "weight_scale")


def joined(contents: Contents, folder: Path) -> Contents:
    config, entries, notes = _configuration(folder), dict(contents.entries), list(contents.notes)
    if (method := config.get("quant_method")) not in _METHODS:
        return contents._replace(notes=(f"its quant_method, {method!r}, is not known, so its tensors are as stored",))
    names, layers, owners, reported = sorted(entries), dict[str, Entry](), dict[str, str](), set[str]()
    for codes, entry in entries.items():
        if codes in owners or not (_CODES.fullmatch(entry.type) or codes.rpartition(".")[2] in _WEIGHTS):
            continue
        name, members = _members(codes, names)
        parts, label = {part: entries[member] for part, member in members.items()}, name.removesuffix(".weight")
        if (layout := layouts.layout_of(parts)) is None:
            continue
        try:
            if strays := [members[part] for part in parts if part not in layout.parts or not parts[part].read]:
                raise UnknownError(f"qarray does not know what {strays[0]!r} does to it")
            with blaming(f"layer {label!r}", unless=UnknownError):
                kind, shape, read = layout.reader(parts, _for_layer(config, label))
        except UnknownError as error:
            notes.append(f"the tensors of layer {label!r} are as stored: {error}")
            reported.update(members.values())
        else:
            layers[name] = Entry(kind, shape, sum(part.nbytes for part in parts.values()), read)
            owners |= dict.fromkeys(members.values(), name)
    if not config and any(layer.type.startswith("GPTQ") for layer in layers.values()):
        notes.append("no config.json lies beside it, so its layers are taken for the first version of GPTQ's format")
    rest = {name: entries[name] for name in names if name not in owners and name not in reported}
    notes += [f"tensor {name!r} is as stored, and may not be its values: {why}" for name, why in _doubts(rest, config)]
    if config and not layers and not notes:
        notes.append("its configuration says that it is quantized, but no such layer was found, so it is as stored")
    in_order = {owners.get(name, name): entry for name, entry in entries.items()} | layers
    return contents._replace(entries=in_order, notes=tuple(notes))


def _starting(prefix: str, names: list[str]) -> Iterator[str]:
    """Of names that are sorted."""
    later = (names[i] for i in range(bisect.bisect_left(names, prefix), len(names)))
    return itertools.takewhile(lambda name: name.startswith(prefix), later)


def _members(codes: str, names: list[str]) -> tuple[str, dict[str, str]]:
    """The name of the array, and its tensors by their parts. Those of `X_scale` and `X.scale` are `weight_scale`."""
    if (leaf := codes.rpartition(".")[2]) in _WEIGHTS:
        module = codes.removesuffix(leaf)
        name, found = f"{module}weight", {x: x.removeprefix(module) for x in _starting(module, names)}
        found = {x: part for x, part in found.items() if "." not in part or part.startswith("weight.")}
    else:
        name = re.sub(r"[._]blocks$", "", codes)
        beside = [codes, *_starting(f"{name}.", names), *_starting(f"{name}_", names)]
        found = {x: f"weight{x.removeprefix(name)}" for x in beside}
    members: dict[str, str] = {}
    for member, part in found.items():
        if not _UNRELATED.search(part := part.replace(".", "_")):
            part = _SYNONYMS.get(part, part)
            members[member if part in members else part] = member
    return name, members


def _doubts(entries: dict[str, Entry], config: Config) -> Iterator[tuple[str, str]]:
    """Tensors that seem to be codes, and why."""
    names, modules = sorted(entries), dict[str, list[str]]()
    for name in filter(_PARAMETER.search, names):
        modules.setdefault(name.rpartition(".")[0], []).append(name)
    for name, entry in entries.items():
        module, _, leaf = name.rpartition(".")
        is_codes = _CODES.fullmatch(entry.type) and entry.shape and not leaf.endswith("zero_point")
        if not (is_codes or (config and leaf.startswith("weight") and _PARAMETER.search(leaf))):
            continue
        if config:
            yield name, "the configuration says that the model is quantized"
        elif "weight" in name and "int" in entry.type and len(entry.shape) > 1:
            yield name, "it is a weight of integers, with no scale that qarray knows"
        else:
            others = _members(name, names)[1].values() if "float" in entry.type else ()
            if beside := next((x for x in itertools.chain(others, modules.get(module, ())) if x != name), None):
                yield name, f"{beside!r} lies beside it"


def _configuration(folder: Path) -> Config:
    found: Config = {}
    for name in ("hf_quant_config.json", "quant_config.json", "quantize_config.json", "config.json"):
        if (folder / name).is_file():
            fields = shards.json_file(folder / name)
            for section in _sections(fields) if name == "config.json" else [fields]:
                found |= {key: x.lower() if type(x) is str else x for key, x in section.items()}
    return found


def _sections(fields: dict[str, Any]) -> Iterator[Config]:
    """Those about quantization. A model of several parts has them under `text_config` and the like."""
    for key, section in fields.items():
        if type(section) is dict:
            is_wanted = key in ("quantization_config", "compression_config", "quantization")
            yield from [section] if is_wanted else _sections(section)


def _for_layer(config: Config, name: str) -> Config:
    """With MLX's settings for that layer, and a list of the groups that name the layer, or else of all."""
    groups = config.get("config_groups")
    listed = [x for x in groups.values() if type(x) is dict] if type(groups) is dict else []
    own = [x for x in listed if type(x.get("targets")) is list and name in x["targets"]]
    return config | (config[name] if type(config.get(name)) is dict else {}) | {"config_groups": own or listed}
