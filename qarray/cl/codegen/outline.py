"""Moves a kernel's body into a function of its own, for PoCL and groups of one work-item.

PoCL compiles three copies of a kernel, and of every function that asks for a work-item's number. A function that
asks for none is compiled once, which takes about half the time.
"""

from __future__ import annotations

import re

from .writer import Program

_HEADING = re.compile(r"^kernel void (\w+)\(SLICE, ([^{]*)\) \{", re.MULTILINE)
_DECLARATION = re.compile(r"\b(?:const|global)\b[^,]*\b(\w+)")


def outlined(program: Program) -> Program:
    return program._replace(source="#define OUTLINED\n" + _HEADING.sub(_calling, program.source))


def _calling(heading: re.Match[str]) -> str:
    """A macro that gives PARAMETERS has a twin that gives ARGUMENTS."""
    name, parameters = heading.groups()
    arguments = _DECLARATION.sub(r"\1", parameters).replace("PARAMETERS", "ARGUMENTS")
    body = f"static __attribute__((noinline)) void one_group(SLICE, const size_t group_number, {parameters})"
    call = f"one_group(first_group, first_group + get_group_id(0), {arguments});"
    return f"{body};\nkernel void {name}(SLICE, {parameters}) {{ {call} }}\n{body} {{"
