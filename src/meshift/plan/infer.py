"""Finds few rules that reproduce the shardings of a live tree."""

import glob
import heapq
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jax.sharding import NamedSharding

from meshift.errors import LayoutError, listing
from meshift.notation import counted, leaf_text, spec_axes, unnumbered
from meshift.plan.leaves import Leaf, leaves_of, parameters_of
from meshift.plan.match import Choice, choose, choose_state
from meshift.plan.patterns import Path, Pattern, tidy
from meshift.plan.rules import Dim, Rule, trimmed

Proposer = Callable[[Path], Iterator[str]]


def infer(tree: Any) -> tuple[list[Rule], list[str]]:
    """The rules, and the axes of the tree's meshes."""
    leaves = [leaf for leaf in leaves_of(tree) if leaf.dtype is not None]
    shardings = {leaf: getattr(leaf.value, "sharding", None) for leaf in leaves}
    _refuse(
        [
            leaf
            for leaf, sharding in shardings.items()
            if not (sharding is None or isinstance(sharding, NamedSharding))
            and not sharding.is_fully_replicated
        ],
        "its sharding names no axes",
        "Give each a NamedSharding.",
    )
    specs = {leaf: tuple(getattr(shardings[leaf], "spec", ())) for leaf in leaves if leaf.shape}
    wanted = {
        leaf: tuple(map(Dim, spec_axes(spec, len(spec))))
        for leaf, spec in specs.items()
        if not (leaf.optimizer and leaf.shape == (1,))
    }
    # The shortest set is NP-hard to find, so this is greedy. A broad rule can be a bad first
    # move, so it searches both with and without them.
    searches = [_Search(wanted).run(broad) for broad in (False, True)]
    best = min(searches, key=lambda search: (len(search.wrong(wanted)), len(search.rules)))
    _refuse(
        best.wrong(wanted),
        "no pattern tells it from a leaf that is sharded otherwise",
        "Give each leaf a path of its own.",
    )
    meshes = (s.mesh for s in shardings.values() if isinstance(s, NamedSharding))
    return list(best.rules.values()), list({a: 0 for mesh in meshes for a in mesh.axis_names})


def _refuse(leaves: Sequence[Leaf], reason: str, mend: str) -> None:
    if leaves:
        rows = [(leaf.text, leaf_text(leaf.shape, leaf.dtype), reason) for leaf in leaves]
        headline = f"A plan cannot describe {counted(len(rows), 'leaf', 'leaves')}"
        raise LayoutError(listing(headline, rows, mend))


def _endings(path: Path) -> Iterator[str]:
    """Literal patterns. The last of them matches this path alone."""
    yield from ("/".join(path[start:]) for start in range(len(path)))
    yield "/" + "/".join(path)


def _families(path: Path) -> Iterator[str]:
    """Patterns for the same leaf in every layer."""
    path = tuple(map(unnumbered, path))
    yield from _endings(path)
    yield from (f"{name}/**/{path[-1]}" for name in path[:-1])
    yield from (f"{name}/**/{path[-2]}/{path[-1]}" for name in path[:-2])
    yield from ("*" + path[-1][dot.start() :] for dot in re.finditer(r"\.", path[-1]))


def _branches(path: Path) -> Iterator[str]:
    """Also patterns for unlike leaves."""
    yield from _families(path)
    yield from (unnumbered(name) + "/**" for name in path[:-1])
    yield "**"


class _Search:
    """Adds the rule that mends the most leaves, until none is wrong."""

    def __init__(self, wanted: dict[Leaf, tuple[Dim, ...]]) -> None:
        self.wanted = wanted
        self.rules: dict[str, Rule] = {}
        self.matches: dict[Leaf, list[Rule]] = {leaf: [] for leaf in wanted}
        self.parameters = parameters_of(list(wanted))
        self.by_ending: dict[Path, list[Leaf]] = defaultdict(list)
        for leaf in wanted:
            for start in range(len(leaf.path) + 1):
                self.by_ending[leaf.path[start:]].append(leaf)
        self.reached: dict[Pattern, list[Leaf]] = {}
        numbers: dict[Any, int] = {}
        self.kinds = {
            leaf: numbers.setdefault((dims, leaf.shape, unnumbered(leaf.text)), len(numbers))
            for leaf, dims in wanted.items()
        }

    def run(self, broad: bool) -> "_Search":
        parameters = [leaf for leaf in self.wanted if leaf not in self.parameters]
        for stage in (parameters, list(self.parameters)):
            while self._extend(stage, _branches if broad else _families, least=2):
                pass
            while self._extend(stage, _endings, least=1):
                pass
        for rule in list(self.rules.values()):
            self._drop_if_idle(rule)
        return self

    def wrong(self, leaves: Any) -> list[Leaf]:
        return [leaf for leaf in leaves if not self._right(leaf)]

    def _right(self, leaf: Leaf) -> bool:
        choice = self._choice(leaf)
        return not choice.flaw and trimmed(choice.dims) == trimmed(self.wanted[leaf])

    def _choice(self, leaf: Leaf) -> Choice:
        if parameter := self.parameters.get(leaf):
            return choose_state(leaf, parameter, self._choice(parameter), self.matches)
        return choose(leaf, self.matches[leaf])

    def _reach(self, pattern: Pattern) -> list[Leaf]:
        if pattern not in self.reached:
            parts = pattern.parts
            start = max(
                (at + 1 for at, part in enumerate(parts) if glob.has_magic(part)), default=0
            )
            near = self.by_ending[() if pattern.last == "value" else parts[start:]]
            self.reached[pattern] = [leaf for leaf in near if leaf.matches(pattern)]
        return self.reached[pattern]

    def _add(self, rule: Rule) -> None:
        self.rules[rule.pattern.text] = rule
        for leaf in self._reach(rule.pattern):
            self.matches[leaf].append(rule)

    def _remove(self, rule: Rule) -> None:
        del self.rules[rule.pattern.text]
        for leaf in self._reach(rule.pattern):
            self.matches[leaf] = [other for other in self.matches[leaf] if other is not rule]

    def _gain(self, rule: Rule, stage: set[Leaf]) -> int:
        reached = self._reach(rule.pattern)
        settled = any(leaf not in stage and leaf not in self.parameters for leaf in reached)
        if settled or rule.pattern.text in self.rules:
            return 0
        reached = [leaf for leaf in reached if leaf in stage]
        # Leaves with the same rules and the same wish fare alike, so one speaks for all.
        alike = defaultdict(list)
        for leaf in reached:
            rules = (self.matches[x] for x in (leaf, self.parameters.get(leaf)) if x)
            alike[self.kinds[leaf], *(tuple(map(id, some)) for some in rules)].append(leaf)
        before = sum(len(same) for same in alike.values() if not self._right(same[0]))
        self._add(rule)
        after = sum(len(same) for same in alike.values() if not self._right(same[0]))
        self._remove(rule)
        return before - after

    def _extend(self, stage: Sequence[Leaf], propose: Proposer, least: int) -> bool:
        """Adds proposals that mend at least `least` leaves. Says whether there was any."""
        proposals = {
            (text, trimmed(self.wanted[leaf])): self.wanted[leaf]
            for leaf in self.wrong(stage)
            for text in map(tidy, propose(tuple(map(glob.escape, leaf.path))))
        }
        rules = [Rule(Pattern(text), dims) for (text, _), dims in proposals.items()]
        members, count = set(stage), len(self.rules)

        def rank(at: int) -> tuple[int, int, int, int]:
            pattern = rules[at].pattern
            return -self._gain(rules[at], members), pattern.text.count("/"), -pattern.weight[0], at

        queue = sorted(map(rank, range(len(rules))))
        while queue and -queue[0][0] >= least:
            old = heapq.heappop(queue)
            if (new := rank(old[-1])) <= old:
                self._add(rules[old[-1]])
            else:
                heapq.heappush(queue, new)
        return len(self.rules) > count

    def _drop_if_idle(self, rule: Rule) -> None:
        reached = self._reach(rule.pattern)
        self._remove(rule)
        if self.wrong(reached) or self.wrong(self.parameters):
            self._add(rule)
