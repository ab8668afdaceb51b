"""What a plan shows of itself, alone and on a mesh."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from meshift.notation import bytes_text, counted, spec_axes
from meshift.pictures import Block, Cut, Table
from meshift.plan.groups import Group
from meshift.plan.rules import Rule

_MOST_PICTURES = 8


class _Split(NamedTuple):
    """How one dimension is cut."""

    text: str
    parts: int
    first: bool


def rule_blocks(rules: Sequence[Rule]) -> list[Block]:
    """A table of the rules, and a picture for each way in which they cut."""
    alike = defaultdict(list)
    for rule in rules:
        names = rule.names or [f"dimension {at}" for at in range(len(rule.dims))]
        splits = tuple(
            _Split(f"{name} by {dim.text}", 2, at == 0)
            for at, (name, dim) in enumerate(zip(names, rule.dims, strict=True))
            if dim.axes
        )
        alike[splits].append(rule.pattern.text)
    rows = [(rule.pattern.text, rule.text) for rule in rules]
    return [
        Table(("leaves", "mesh axes of each dimension"), rows),
        *_section(
            "How the rules cut, drawn in halves whatever the mesh",
            [_cut(patterns, splits) for splits, patterns in alike.items()],
        ),
    ]


def group_table(groups: Sequence[Group]) -> Table:
    marked = any(group.leaves[0].fallback for group in groups)
    head = ["leaves", "sharding (! = less than its rule asks)" if marked else "sharding"]
    head += ["a device", "+ optimizer"] if any(group.state for group in groups) else ["a device"]
    rows = [
        [
            group.path + (f" (x{len(group.leaves)})" if len(group.leaves) > 1 else ""),
            group.text + ("  !" if group.leaves[0].fallback else ""),
            bytes_text(group.bytes_per_device),
            bytes_text(group.state_bytes_per_device) if group.state else "-",
        ][: len(head)]
        for group in groups
    ]
    return Table(head, rows, figures=len(head) - 2)


def group_pictures(groups: Sequence[Group], sizes: Mapping[str, int]) -> list[Block]:
    """A picture for each way in which the mesh cuts leaves, the costliest first."""
    alike = defaultdict(list)
    for group in sorted(groups, key=lambda group: -_held([group])):
        leaf = group.leaves[0]
        splits = tuple(
            _Split(f"dimension {at} by {'/'.join(axes)}, in {parts} parts", parts, at == 0)
            for at, axes in enumerate(spec_axes(leaf.spec, len(leaf.shape)))
            if (parts := math.prod(sizes[axis] for axis in axes)) > 1
        )
        alike[splits].append(group)
    cuts = []
    for splits, same in sorted(alike.items(), key=lambda item: -_held(item[1])):
        shards = math.prod(split.parts for split in splits)
        copies = math.prod(sizes.values()) // shards
        note = f"{bytes_text(_held(same))} a device"
        if splits:
            note += f"; {shards} shards, each on {counted(copies, 'device')}"
        cuts.append(_cut([group.path for group in same], splits, note))
    return _section("How the leaves are cut", cuts)


def _held(groups: Sequence[Group]) -> int:
    return sum(group.bytes_per_device + group.state_bytes_per_device for group in groups)


def _cut(names: Sequence[str], splits: Sequence[_Split], *notes: str) -> Cut:
    # As a matrix is written: a lone cut of any dimension but the first runs across.
    at = int(len(splits) > 1 or any(split.first for split in splits))
    ways = {"down:  ": splits[:at], "across:": splits[at:]}
    texts = [f"{way} {split.text}" for way, some in ways.items() for split in some]
    rows, columns = (math.prod(split.parts for split in some) for some in ways.values())
    return Cut(names, [*(texts or ["whole on every device"]), *notes], rows, columns)


def _section(heading: str, cuts: Sequence[Cut]) -> list[Block]:
    if not cuts:
        return []
    more = len(cuts[_MOST_PICTURES:])
    rest = [f"{counted(more, 'more cut is', 'more cuts are')} not drawn."] if more else []
    return [f"{heading}. One device's shard is shaded.", *cuts[:_MOST_PICTURES], *rest]
