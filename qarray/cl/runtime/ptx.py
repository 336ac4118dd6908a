"""Turns a compiled NVIDIA kernel into a block of PTX that `persistent.cl` can run as one of its members."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

_KERNEL = re.compile(
    r"\.address_size 64(.*?)(?:\.visible\s+)?\.entry \w+\((.*?)\)[^{]*\{(.*?)\n\}\s*(?:\.metadata_section|[\0\s]*\Z)",
    re.DOTALL,
)
_PARAMETER = re.compile(r"\.param\s[^,]*?(\w+)(?:\[(\d+)\])?\s*(?:,|$)")
_SHARED = re.compile(r"\.shared\s+(?:\.align \d+\s+)?\.[a-z](\d+)\s+([\w$]+)(?:\[(\d+)\])?;")
# Only these say the same in a member as in a launch of its own, once the group's number and size are put in.
_SPECIAL = re.compile(r"%(?!(?:[a-z]{1,2}\d+|[a-z]{1,2}<|SPL?|tid\.x|laneid|envreg[03])\b)")
_UNKNOWN = re.compile(r"\b(?:call|exit|cvta\.param|barrier|bar\.(?!sync\s+1,|warp))\b")
_REGISTERS = re.compile(r"\.reg\s+\.(\w+)\s+(%\w+)<(\d+)>;")
_MEMBER = re.compile(r"/\*member (\d+) (\S+) (\S+) (\S+)\*/")


class Member(NamedTuple):
    """Its code, for `group` work-items. `starts` has the word at which each argument lies, and the word after them."""

    code: str
    group: int
    starts: tuple[int, ...]
    local_bytes: int


def member(binary: bytes, group: int) -> Member | None:
    """None if the kernel has anything that is not known to work there."""
    found = _KERNEL.search(re.sub(r"//.*", "", binary.decode(errors="replace")))
    if found is None or _SHARED.sub("", found[1]).strip():
        return None
    places, starts, local_bytes = dict[str, tuple[str, int]](), [0], 0
    for name, size in _PARAMETER.findall(found[2].strip()):
        places[name] = "words", 8 * starts[-1]
        starts.append(starts[-1] + -(-int(size or 8) // 16) * 2)
    for bits, name, count in _SHARED.findall(found[1] + found[3]):
        places[name] = "pool", local_bytes
        local_bytes += -(-int(count or 1) * int(bits) // 128) * 16

    def address(use: re.Match[str]) -> str:
        base, offset = places[use[1]]
        return f"[member_{base}+{offset + int(use[2] or 0)}]"

    def moved(use: re.Match[str]) -> str:
        base, offset = places[use[3]]
        return f"add.u{use[1]} {use[2]}, member_{base}{use[1].replace('32', '')}, {offset};"

    names, code = "|".join(map(re.escape, places)), _SHARED.sub("", found[3])
    code = re.sub(rf"\[({names})(?:\+(\d+))?\]", address, code)
    code = re.sub(rf"mov\.[bu](32|64)\s+(%\w+), ({names});", moved, code)
    # What an earlier member has written must not come from the cache for constant memory.
    replaced = {r"\bld\.param\b": "ld.shared", r"\bld\.global\.nc\b": "ld.global", r"\bret;": "bra member_end;"}
    replaced |= {r"%ctaid\.x": "member_group", r"%ntid\.x": str(group), r"\bbar\.sync\s+0;": f"bar.sync 1, {group};"}
    for old, new in replaced.items():
        code = re.sub(old, new, code)
    if _SPECIAL.search(code) or _UNKNOWN.search(code) or re.search(rf"(?:{names})\b", code):
        return None
    # A register that some path leaves unset would count as in use all round the loop, and crowd out other members'.
    return Member(_REGISTERS.sub(_cleared, code), group, tuple(starts), local_bytes)


def _cleared(declaration: re.Match[str]) -> str:
    kind, name, count = declaration.groups()
    zero = "0.0" if kind[0] == "f" else "0"
    return declaration[0] + "".join(f"mov.{kind} {name}{i}, {zero};" for i in range(int(count)))


def spliced(binary: bytes, members: Sequence[Member], resident: int) -> bytes:
    """`persistent.cl` with its members, for `resident` groups on each multiprocessor."""

    def block(marker: re.Match[str]) -> str:
        number, group, words, pool = marker.groups()
        if int(number) >= len(members):
            return ""
        return f"""{{
            .reg .pred member_idle;
            .reg .b32 member_group, member_words, member_pool;
            .reg .b64 member_words64, member_pool64;
            mov.b32 member_group, %tid.x;
            setp.ge.u32 member_idle, member_group, {members[int(number)].group};
            @member_idle bra member_end;
            mov.b32 member_group, {group};
            mov.b32 member_words, {words};
            mov.b32 member_pool, {pool};
            cvt.u64.u32 member_words64, member_words;
            cvt.u64.u32 member_pool64, member_pool;
            {{ {members[int(number)].code} }}
            member_end:
        }}"""

    ptx = re.sub(r"(\.reqntid[^\n]*\n)", rf"\1.minnctapersm {resident}\n", binary.decode())
    if not {int(marker[0]) for marker in _MEMBER.findall(ptx)}.issuperset(range(len(members))):
        raise RuntimeError("the driver's PTX lacks the places of the kernel's members")
    return _MEMBER.sub(block, ptx).encode()
