"""Which snapshots the keepers hold, in which slots, and when one may be overwritten."""

import itertools
import math
from collections.abc import Collection, Iterable, Mapping

from meshift.elastic.controller.roster import Roster
from meshift.elastic.controller.state import Context
from meshift.elastic.controller.stored_snapshot import StoredSnapshot, found_in
from meshift.elastic.controller.world import World
from meshift.elastic.protocol import messages
from meshift.elastic.protocol.dispersal import Dispersal
from meshift.elastic.protocol.failure import Failure
from meshift.elastic.protocol.snapshot import (
    FROZEN_SLOTS,
    SLOTS,
    Holding,
    Part,
    ShardedState,
    Snapshot,
)


class SnapshotCatalog:
    """The controller's record of the keepers' memory.

    Attributes:
        pinned: The snapshot that a checkpoint is being written from.
        pinned_frozen: Its frozen leaves, while those are being written.
        has_new_pages: Whether the slot of the last new snapshot had to be laid out anew.
        has_had_one: Whether a snapshot was ever completed, under this leader or an earlier one.
    """

    def __init__(self, context: Context, roster: Roster) -> None:
        self._context, self._roster = context, roster
        self.pinned: StoredSnapshot | None = None
        self.pinned_frozen: StoredSnapshot | None = None
        self.has_new_pages, self.has_had_one = False, False
        self._stored: list[StoredSnapshot] = []
        # For each slot in use, the mesh and hosts that its memory is laid out for.
        self._used_slots: dict[int, tuple[str, frozenset[int]] | None] = {}

    def best(
        self, hosts: Collection[int] | None = None, before: float = math.inf
    ) -> StoredSnapshot | None:
        """The newest that the keepers of `hosts`, or all that there are, can give whole."""
        return next((stored for stored in self._whole(hosts) if stored.step < before), None)

    def frozen(self) -> StoredSnapshot | None:
        """The newest whole snapshot of the frozen leaves."""
        return next(iter(self._whole(frozen=True)), None)

    def holdings(self, stored: StoredSnapshot) -> tuple[Holding, ...]:
        """What the keepers can give of a whole snapshot, after its frozen leaves if it has any."""
        parts = [self.frozen() if stored.part is Part.CHANGING else None, stored]
        return tuple(part.holding.among(self._roster.keepers()) for part in parts if part)

    def inherit(self, held: Mapping[int, Iterable[messages.HeldSnapshot]], reached: int) -> None:
        """Takes over what hosts hold from earlier leaders, up to the step that the log has."""
        for stored in found_in(held, reached):
            self._stored.append(stored)
            self._used_slots[stored.holding.snapshot.slot] = None
            self.has_had_one = True

    def forget_damaged(self, failure: Failure) -> bool:
        """Gives up the snapshot whose pieces failed their checksums, if that is the failure."""
        self._stored = [s for s in self._stored if s.holding.snapshot.serial != failure.damaged]
        return failure.damaged is not None

    def forget_passed_over(self, step: int) -> None:
        """A world has the state before this step, so only a snapshot of that step still serves."""
        self._stored = [s for s in self._stored if s.step == step or not s.is_passed_over]
        for stored in self._stored:
            stored.is_passed_over = False

    def forget_after(self, step: int) -> None:
        """The job has gone back past these, which new frozen leaves would make whole again."""
        self._stored = [s for s in self._stored if s.step <= step or s.part is not Part.CHANGING]

    def is_whole(self, stored: StoredSnapshot) -> bool:
        return stored in self._whole()

    def whole_like(self, stored: StoredSnapshot) -> StoredSnapshot | None:
        """The snapshot if it is whole, or else the copy of it that later hosts have."""
        same = [one for one in self._whole() if one.step == stored.step]
        return stored if stored in same else next(iter(same), None)

    def _whole(
        self, hosts: Collection[int] | None = None, *, frozen: bool = False
    ) -> list[StoredSnapshot]:
        hosts = self._roster.keepers() if hosts is None else hosts
        for stored in self._stored:
            stored.holding = stored.holding.among(self._roster.hosts)
        whole = [
            stored for stored in reversed(self._stored) if stored.holding.among(hosts).is_whole
        ]
        bases = [stored for stored in whole if stored.part is Part.FROZEN]
        parts = (Part.ALL, Part.CHANGING) if bases else (Part.ALL,)
        others = (stored for stored in whole if stored.part in parts)
        return bases if frozen else sorted(others, key=lambda s: (s.is_passed_over, -s.step))

    def _needed_slots(self) -> set[int]:
        """A snapshot stays until a later one has all its copies."""
        needed = [self.pinned, self.pinned_frozen]
        for whole in (self._whole(), self._whole(frozen=True)):
            needed += [*whole[:1], *[stored for stored in whole if stored.copied][:1]]
        return {stored.holding.snapshot.slot for stored in needed if stored}

    def protected_at(self, world: World) -> int | None:
        """The step of a snapshot that would outlive as many losses as this world can."""
        safe = [stored for stored in reversed(self._stored) if self.protects(stored, world)]
        parts = (Part.ALL, Part.CHANGING)[: 1 + any(stored.part is Part.FROZEN for stored in safe)]
        steps = (stored.step for stored in safe if stored.part in parts)
        return next(steps, None) if self.dispersal(world).can_lose else None

    def dispersal(self, world: World) -> Dispersal:
        """How this world's snapshots are made to outlive its hosts."""
        if not self._roster.cluster.replaces_workers:
            return Dispersal(world.numbers)
        # Within one named domain, each machine is still a domain.
        named = (host.domain or host.address[0] for host in world.hosts)
        machines = (host.address[0] for host in world.hosts)
        return Dispersal.over(world.numbers, self._context.options.snapshot_copies, named, machines)

    def protects(self, stored: StoredSnapshot, world: World) -> bool:
        """Whether all of it is on hosts of this world, and as safe as it can be there."""
        snapshot, holders = stored.holding.snapshot, stored.holding.among(world.numbers).hosts
        is_whole = stored.copied and holders.issuperset(snapshot.hosts)
        return is_whole and snapshot.dispersal.is_as_safe_as(self.dispersal(world))

    def new(
        self,
        world: World,
        step: int,
        part: Part,
        sharded: ShardedState,
        dispersal: Dispersal,
        *,
        keeps_one: bool,
    ) -> Snapshot:
        """Names a snapshot, and forgets the one whose slot it takes."""
        slots = FROZEN_SLOTS if part is Part.FROZEN else range(SLOTS)
        overwrites = keeps_one and part is not Part.FROZEN and not self.pinned
        slot = min(set(slots) - (set() if overwrites else self._needed_slots()))
        self._stored = [stored for stored in self._stored if stored.holding.snapshot.slot != slot]
        laid_out_for = (sharded.mesh, frozenset(world.numbers))
        self.has_new_pages = self._used_slots.get(slot) != laid_out_for
        self._used_slots[slot] = laid_out_for
        members = (tuple(world.devices), dispersal, part)
        return Snapshot(next(self._context.serials), step, slot, sharded, *members)

    def add(self, snapshot: Snapshot, hosts: Iterable[int] = ()) -> StoredSnapshot:
        """Enters a snapshot, of which these hosts have their own shards so far."""
        self._stored.append(stored := StoredSnapshot(Holding(snapshot, frozenset(hosts))))
        return stored

    def free_spare_slots(self, usual: int) -> None:
        """Those beyond the usual number, unless a snapshot in them is still needed."""
        self._free(self._used_slots.keys() - {*range(usual), *self._needed_slots()})

    def free_saved(self, stored: StoredSnapshot, last_begun: int) -> None:
        """Gives back the memory of a snapshot that was taken only to be written."""
        if stored in self._stored and not stored.copied:
            # A later one, which is being taken or waits to be written, needs the frozen leaves too.
            is_last = last_begun <= stored.step and all(
                one.step <= stored.step or one.part is Part.FROZEN for one in self._stored
            )
            frozen = (s for s in self._stored if s.part is Part.FROZEN and is_last and not s.copied)
            self._free([one.holding.snapshot.slot for one in (stored, *frozen)])

    def _free(self, slots: Collection[int]) -> None:
        self._stored = [
            stored for stored in self._stored if stored.holding.snapshot.slot not in slots
        ]
        self._used_slots = {
            slot: one for slot, one in self._used_slots.items() if slot not in slots
        }
        for host, slot in itertools.product(self._roster.keepers(), slots):
            self._roster.hosts[host].call(messages.FreeSlot(slot))
