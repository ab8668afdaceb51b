"""For each of the judge's rules, a bug in the real code that breaks it, and must be noticed."""

import copy
from typing import NamedTuple

import pytest
from msgspec.structs import replace

from meshift.elastic.controller import decide, divergence
from meshift.elastic.controller.checkpointing import Checkpointing
from meshift.elastic.controller.controller import Controller
from meshift.elastic.controller.forming import Forming
from meshift.elastic.controller.recovery import Recovery
from meshift.elastic.controller.roster import Host, Roster
from meshift.elastic.controller.saving import Saving
from meshift.elastic.controller.snapshot_catalog import SnapshotCatalog
from meshift.elastic.controller.snapshots import Snapshots
from meshift.elastic.controller.world import World
from meshift.elastic.election.candidate import Candidate
from meshift.elastic.election.succession import Succession
from meshift.elastic.keeper.keeper import Keeper
from meshift.elastic.protocol import messages
from meshift.elastic.protocol.messages import Stop
from meshift.elastic.protocol.snapshot import FROZEN_SLOTS, Holding, Part
from meshift.runs.events import Departure, Source
from meshift.runs.terms import Terms
from tests.elastic.simulation.clock import now
from tests.elastic.simulation.judge import Rule
from tests.elastic.simulation.rendezvous import Rendezvous
from tests.elastic.simulation.scenario import Run, play
from tests.elastic.simulation.scripts import Loop, Script, Slip

USUAL = {"count": 4, "checkpoint_every": None}
USUAL |= {"hosts": 3, "min_hosts": 1, "snapshot_every": 2, "snapshot_copies": 2, "scripted": False}
# In these, the job has a frozen leaf.
SEEDS = range(2, 300, 3)


class OnceDelayed(Rendezvous):
    """A host that was once late must be judged like any other."""

    def add_machine(self):
        machine = super().add_machine()
        machine.cable.down_until = machine.apart_until = now() + 0.001
        return machine


class Bug(NamedTuple):
    plant: object
    rule: Rule
    faults: list
    kinds: tuple
    options: dict


BUGS = []


def breaks(rule, faults="death", kinds=(Run, OnceDelayed), **options):
    """Its function gets `wrap(owner, name, new)`, where `new` gets the old function first."""
    return lambda plant: BUGS.append(Bug(plant, rule, faults.split(), kinds, USUAL | options))


def alter(wrap, kind, change):
    """Has the controller ask `change(request, host)` in place of each request of a kind."""

    def call(usual, host, request, *worker):
        return usual(host, change(request, host) if isinstance(request, kind) else request, *worker)

    wrap(Host, "call", call)


def script(slip=None, **options):
    return {"scripted": True, "program": Script((Loop(3), Loop(5)), slip, 1), **options}


async def nothing(*_, **__):
    pass


@breaks(Rule.SNAPSHOT_OUTLIVES_THE_NEXT)
def last_snapshot_is_overwritten(wrap):
    wrap(SnapshotCatalog, "_needed_slots", lambda usual, self: usual(self) & set(FROZEN_SLOTS))


@breaks(Rule.FROZEN_PART_OUTLIVES_THE_NEXT)
def frozen_leaves_are_overwritten(wrap):
    wrap(SnapshotCatalog, "_needed_slots", lambda usual, self: usual(self) - set(FROZEN_SLOTS))


@breaks(Rule.ANNOUNCED_COPIES_EXIST)
def keeper_only_says_that_it_has_copied(wrap):
    async def carry_out(usual, keeper, request, number):
        if (
            isinstance(request, messages.Disperse)
            and keeper.hello.host == request.snapshot.hosts[0]
        ):
            return messages.Copied(0.1, 1, 0)
        return await usual(keeper, request, number)

    wrap(Keeper, "_carry_out", carry_out)


@breaks(Rule.SHARD_IS_RIGHT)
def worker_is_not_told_of_a_snapshot(wrap):
    async def pass_on(usual, keeper, request, number):
        is_snapshot = isinstance(request, messages.TakeSnapshot)
        return messages.Done() if is_snapshot else await usual(keeper, request, number)

    wrap(Keeper, "_pass_on", pass_on)


@breaks(Rule.COPY_KEEPS_ITS_STEP)
def renewed_snapshot_gets_the_worlds_step(wrap):
    def new(usual, catalog, world, _, *rest, **named):
        return usual(catalog, world, world.step, *rest, **named)

    wrap(SnapshotCatalog, "new", new)


@breaks(Rule.EVERY_PART_IS_RESTORED)
def frozen_leaves_are_not_restored(wrap):
    wrap(SnapshotCatalog, "holdings", lambda usual, self, kept: usual(self, kept)[-1:])


@breaks(Rule.CHECKPOINT_IS_RIGHT, "store_away", snapshot_every=1, checkpoint_every=5)
def snapshot_is_reused_while_it_is_saved(wrap):
    def attempt(usual, checkpointing, *arguments):
        checkpointing._snapshots.catalog.pinned = None
        return usual(checkpointing, *arguments)

    wrap(Checkpointing, "_attempt", attempt)


@breaks(Rule.FROZEN_PART_IS_RIGHT, checkpoint_every=2)
def frozen_leaves_are_not_written(wrap):
    def to_write(usual, holding, host):
        return [] if holding.snapshot.part is Part.FROZEN else usual(holding, host)

    wrap(Holding, "to_write", to_write)


@breaks(Rule.CHECKPOINT_HAS_FROZEN_PART, checkpoint_every=2)
def checkpoint_does_not_name_its_frozen_part(wrap):
    wrap(Checkpointing, "_write_part", lambda usual, *arguments, **_: usual(*arguments[:5]))


@breaks(Rule.WORLD_SKIPS_NO_STEP)
def recovery_goes_on_after_the_snapshots_step(wrap):
    async def origin(usual, checkpointing):
        source, step = await usual(checkpointing)
        return decide.Origin(source, step + 2 * (source is Source.SNAPSHOT))

    wrap(Checkpointing, "origin", origin)


@breaks(Rule.WORLD_HAS_THE_NEWEST_STATE)
def recovery_ignores_snapshots(wrap):
    wrap(decide, "origin", lambda usual, _, checkpoint: usual(None, checkpoint))


@breaks(Rule.STEPS_COME_IN_ORDER)
def steps_are_logged_twice(wrap):
    wrap(Controller, "hear", lambda usual, *arguments: (usual(*arguments), usual(*arguments)))


@breaks(Rule.STEP_IS_THE_LAST_WORLDS, "worker_crash")
def late_report_of_a_retired_worker_is_heard(wrap):
    heard = {}

    async def form(usual, forming, world):
        await usual(forming, world)
        if forming.context in heard:
            forming.hear(heard[forming.context])

    wrap(
        Controller,
        "hear",
        lambda usual, job, said: usual(job, heard.setdefault(job.context, said) and said),
    )
    wrap(Forming, "form", form)


@breaks(Rule.LOSS_IS_THE_UNDISTURBED_ONE, "worker_crash", snapshot_every=0, checkpoint_every=1)
def older_checkpoint_is_read(wrap):
    alter(
        wrap, messages.FromCheckpoint, lambda asked, _: replace(asked, location=str(asked.step - 1))
    )


@breaks(Rule.COLLECTIVES_MATCH, "worker_crash")
def one_host_starts_afresh(wrap):
    def change(asked, host):
        return messages.FromInit(asked.mesh) if host.number == asked.hosts[-1] else asked

    alter(wrap, messages.FromSnapshot, change)


@breaks(Rule.JOB_GOES_ON, "silent_death")
def silent_host_is_never_given_up(wrap):
    wrap(Roster, "drop", lambda usual, *named: Departure.SILENT in named or usual(*named))


@breaks(Rule.JOB_ENDS_FOR_A_REASON)
def loss_of_a_host_ends_the_job(wrap):
    wrap(decide, "after_abort", lambda *_: decide.Action.END)


@breaks(Rule.END_SAVES_THE_NEWEST_STATE, "failing_batch", checkpoint_every=0)
def failed_job_saves_nothing(wrap):
    def end(usual, job, failure):
        job.checkpointing.save_good = nothing
        return usual(job, failure)

    wrap(Controller, "_end", end)


@breaks(Rule.JOB_STOPS, "last_words_lost")
def signals_are_ignored(wrap):
    wrap(Controller, "stop", lambda *_: None)
    wrap(Keeper, "give_notice", lambda *_: None)


@breaks(Rule.NOTICE_COSTS_NO_STEP, "last_words_lost", (OnceDelayed,), snapshot_every=50)
def hosts_leave_without_a_last_snapshot(wrap):
    wrap(Snapshots, "current", nothing)


@breaks(Rule.LOG_HAS_EVERY_STEP, "death_of_the_leader store_away", (OnceDelayed,))
def last_lines_of_a_dead_leader_are_dropped(wrap):
    wrap(Succession, "_inherit", lambda usual, self, state: usual(self, replace(state, lines=())))
    wrap(SnapshotCatalog, "inherit", lambda usual, self, held, _: usual(self, held, 10**9))


@breaks(Rule.TERMS_RISE, "death_of_the_leader", (OnceDelayed,))
def every_claim_wins(wrap):
    wrap(Terms, "claim", lambda usual, terms, record: usual(terms, record) or record.number > 1)


@breaks(Rule.COMMAND_RAISES_NOTHING, "death_of_the_leader store_away", (OnceDelayed,))
def store_that_is_away_is_not_expected(wrap):
    async def look(_, member):
        member._record = await member._clock.in_thread(member._site.terms.latest)
        member._still_since = member._still_since or now()
        return member._record

    wrap(Candidate, "_look", look)


@breaks(Rule.EVERY_ERROR_IS_HANDLED, "worker_crash")
def end_of_a_worker_is_not_understood(wrap):
    def hear(usual, roster, host, envelope):
        assert not isinstance(envelope.body, messages.WorkerEnded)
        usual(roster, host, envelope)

    wrap(Roster, "_hear", hear)


@breaks(Rule.CHECKPOINT_IS_RIGHT, **script(checkpoint_every=2))
def tracked_values_get_the_first_hosts_size(wrap):
    async def pack(usual, *arguments):
        return await usual(*arguments) - 1

    wrap(Snapshots, "_pack", pack)


@breaks(Rule.LOOP_END_IS_SAVED_FIRST, **script())
def code_after_the_loop_does_not_wait(wrap):
    wrap(Saving, "save_loop_end", nothing)


@breaks(Rule.RECOVERY_IS_CHECKED, **script())
def new_workers_are_not_told_what_input_to_expect(wrap):
    alter(wrap, messages.RestoreTracked, lambda asked, _: replace(asked, expected=None))


@breaks(Rule.PARTING_IS_NAMED, **script(Slip.CALL_IN_STEP))
def hosts_that_did_not_call_are_blamed(wrap):
    wrap(divergence, "hosts_text", lambda usual, hosts: usual([host + 100 for host in hosts]))


@breaks(Rule.PARTING_COSTS_NO_STEP, count=0, **script(Slip.CALL_IN_STEP))
def steps_before_a_parting_are_not_run_again(wrap):
    async def give_up(_, job, failure):
        return failure

    wrap(Recovery, "_go_back_to", give_up)


@breaks(Rule.FINISHED_JOB_IS_WHOLE, **script())
def job_ends_with_its_first_loop(wrap):
    async def advance(usual, world, *arguments):
        await usual(world, *arguments)
        world.stop = Stop.AFTER_SCRIPT if world.stop is Stop.AFTER_LOOP else world.stop

    wrap(World, "advance", advance)


def test_every_rule_has_a_bug():
    assert {bug.rule for bug in BUGS} == set(Rule)


@pytest.mark.parametrize(
    ("bug", "kind"),
    [
        pytest.param(bug, kind, id=f"{bug.plant.__name__}-{kind.__name__}")
        for bug in BUGS
        for kind in bug.kinds
    ],
)
def test_planted_bug_is_caught(monkeypatch, bug, kind):
    def wrap(owner, name, new):
        usual = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, **named: new(usual, *given, **named))

    def is_broken(seed):
        run = play(seed, kind=kind, faults=bug.faults, **copy.deepcopy(bug.options))
        return any(one.startswith(bug.rule.name) for one in run.judge.violations)

    bug.plant(wrap)
    seed = next(filter(is_broken, SEEDS), None)
    assert seed is not None
    monkeypatch.undo()
    assert not is_broken(seed)
