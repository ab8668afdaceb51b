"""One snapshot on the keepers: what they hold of it, and how they complete it."""

import asyncio
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from meshift.elastic.controller.roster import Host, Roster
from meshift.elastic.controller.state import Context
from meshift.elastic.protocol import messages
from meshift.elastic.protocol.snapshot import (
    Holding,
    Part,
)


@dataclass(eq=False)
class StoredSnapshot:
    """A snapshot of which every host stored its own shards. Once `copied`, so are the pieces.

    One that `is_passed_over` serves only if no other is whole.
    """

    holding: Holding
    copied: bool = False
    is_passed_over: bool = False

    @property
    def step(self) -> int:
        return self.holding.snapshot.step

    @property
    def part(self) -> Part:
        return self.holding.snapshot.part


def found_in(
    held: Mapping[int, Iterable[messages.HeldSnapshot]], reached: int
) -> Iterator[StoredSnapshot]:
    """Those that hosts say they hold, up to a step, the oldest first."""
    found: dict[int, dict[int, messages.HeldSnapshot]] = {}
    for host, each in held.items():
        for one in each:
            is_logged = one.snapshot.step <= reached or one.snapshot.part is Part.FROZEN
            if is_logged and host in one.snapshot.hosts:
                found.setdefault(one.snapshot.serial, {})[host] = one
    for _, hosts in sorted(found.items()):
        snapshot = next(iter(hosts.values())).snapshot
        # A dead owner cannot say how far it got, but the holders of its pieces can.
        dispersed = frozenset(
            owner
            for owner, share in snapshot.shares.items()
            if all(owner in hosts[host].pieces for host in share.holders if host in hosts)
        )
        done = {host for host, one in hosts.items() if one.has_dispersed}
        copied = done >= held.keys() & snapshot.hosts and dispersed >= snapshot.shares.keys()
        holding = Holding(snapshot, frozenset(hosts), dispersed)
        yield StoredSnapshot(holding, copied)


async def complete(
    context: Context,
    roster: Roster,
    stored: StoredSnapshot,
    hosts: list[Host],
    source: Holding | None,
) -> list[list[messages.Copied]]:
    """Has keepers fetch it from any `source` and disperse it. Gives each round's costs by host."""
    snapshot, rounds = stored.holding.snapshot, []
    keepers = roster.keepers() | {host.number: host.address for host in hosts}
    # The hosts outside a large domain take in all its shares, which is up to three each.
    size = snapshot.sharded.bytes_per_device * max(snapshot.devices)
    seconds = context.deadlines.moving(3 * size)

    def has_own(host: int) -> None:
        stored.holding = replace(stored.holding, hosts=stored.holding.hosts | {host})

    def has_dispersed(host: int) -> None:
        stored.holding = replace(stored.holding, dispersed=stored.holding.dispersed | {host})

    async def ask(request: messages.Request[messages.Copied], done: Callable[[int], None]) -> None:
        def count(host: int, answer: "asyncio.Future[messages.Copied]") -> None:
            if not answer.cancelled() and not answer.exception():
                done(host)

        answers = [host.call(request) for host in hosts]
        for host, answer in zip(hosts, answers, strict=True):
            answer.add_done_callback(functools.partial(count, host.number))
        every = asyncio.gather(*answers)
        rounds.append(await context.timer.within(seconds, every, "No copy came"))

    if source:
        await ask(messages.Respread(snapshot, keepers, source), has_own)
    await ask(messages.Disperse(snapshot, keepers), has_dispersed)
    stored.copied = True
    return rounds
