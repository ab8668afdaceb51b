"""Several hosts die at once, under the real controller and keepers on simulated machines."""

import asyncio
import itertools

import pytest

from meshift.runs import events
from meshift.runs.margin import Margin
from tests.elastic.simulation.machines import Worker
from tests.elastic.simulation.rendezvous import Rendezvous
from tests.elastic.simulation.scenario import Run, play
from tests.elastic.simulation.scripts import Loop, Script

DEFAULTS = {"devices_per_host": 1, "min_hosts": 1, "snapshot_every": 4, "snapshot_copies": None}
DEFAULTS |= {"checkpoint_every": None, "scripted": False, "racks": 1}
FROZEN_SEED = 2


def after(*acts, kind=Run, seed=0, **options):
    """Gives a way to look up the events. Each act has time before and after."""

    async def script(run):
        run.start()
        for act in acts:
            await asyncio.sleep(30)
            await act(run)
        await asyncio.sleep(35)

    run = play(seed, script, kind, **DEFAULTS | options)
    assert not run.judge.violations
    return lambda kind: [event for event in run.judge.events if isinstance(event, kind)]


def kill(*places, apart=0.0):
    async def act(run):
        machines = list(run.cluster.machines.values())
        for place in places:
            machines[place].die()
            await asyncio.sleep(apart)

    return act


def damage(*ports):
    async def act(run):
        for machine in map(run.cluster.machines.get, ports):
            for snapshot, _ in machine.slots.values():
                machine.rotten |= {(snapshot.serial, o) for o in machine.pieces(snapshot)}
        await kill(0)(run)

    return act


def sources(of):
    return [world.source.value for world in of(events.WorldFormed)[1:]]


@pytest.mark.parametrize(
    ("hosts", "lost", "apart"),
    [
        (6, (0, 1), 0),
        (6, (0, 5), 0),
        (6, (2, 3), 0.9),
        (9, (3, 4, 5), 0),
        (9, (0, 1, 8), 0.45),
    ],
)
def test_third_of_the_hosts_die_and_the_job_goes_on_from_memory(hosts, lost, apart):
    of = after(kill(*lost, apart=apart), hosts=hosts)
    assert set(sources(of)) == {"snapshot"}
    assert len(of(events.WorldFormed)[-1].hosts) == hosts - len(lost)


@pytest.mark.parametrize("scripted", [False, True])
@pytest.mark.parametrize("kind", [Run, Rendezvous])
def test_two_bursts_take_the_leaders_of_a_job_with_frozen_leaves(kind, scripted):
    program = {"program": Script((Loop(500),), None, 1)} if scripted else {}
    acts = kill(0, 1, 2), kill(3, 4)
    of = after(*acts, kind=kind, seed=FROZEN_SEED, hosts=9, scripted=scripted, **program)
    assert set(sources(of)) == {"snapshot"} and len(of(events.WorldFormed)[-1].hosts) == 4
    assert [event.can_lose for event in of(events.Protected)][-2:] == [2, 1]


@pytest.mark.parametrize(("hosts", "lost"), [(3, (0, 2)), (4, (1, 3)), (8, (0, 2, 4, 6))])
def test_domain_of_more_than_a_third_dies_and_the_job_goes_on_from_memory(hosts, lost):
    of = after(kill(*lost), hosts=hosts, racks=2)
    assert sources(of) == ["snapshot"] and of(events.SnapshotTaken)[0].can_lose_domain


def test_checkpoint_is_written_from_pieces_where_too_few_hosts_are_left():
    of = after(kill(1, 2), seed=FROZEN_SEED, hosts=6, min_hosts=6)
    (saved,), (waiting, *_) = of(events.CheckpointSaved), of(events.Waiting)
    assert saved.step == waiting.step >= of(events.SnapshotTaken)[-1].step > 0


def test_copies_say_how_many_may_die_and_one_more_falls_back():
    assert sources(after(kill(0, 1, 2), hosts=4, snapshot_copies=4)) == ["snapshot"]
    of = after(kill(0, 1), hosts=6, snapshot_copies=2, checkpoint_every=8)
    assert sources(of) == ["checkpoint"]


def test_damaged_piece_costs_nothing_while_there_is_a_spare():
    of = after(damage(1), hosts=6, snapshot_every=1000)
    assert sources(of) == ["snapshot"] and not of(events.Warned)


def test_damaged_snapshots_are_passed_over_for_the_checkpoint():
    of = after(damage(1), hosts=3, snapshot_every=1000, checkpoint_every=5)
    assert sources(of) == ["checkpoint"] and "damaged" in of(events.Warned)[0].message


def test_damaged_snapshots_do_not_count_as_crashes_in_a_row(monkeypatch):
    usual, crashes = Worker._FromCheckpoint, [1, 2]

    async def crash_twice(worker, request):
        if worker.rank == 0 and crashes and crashes.pop():
            worker.crash()
        return await usual(worker, request)

    monkeypatch.setattr(Worker, "_FromCheckpoint", crash_twice)
    of = after(damage(1), hosts=3, snapshot_every=1000, checkpoint_every=5)
    assert sources(of) == ["checkpoint"] and not crashes and not of(events.End)


def test_log_says_how_many_can_be_lost_at_each_moment():
    margin, said = Margin(), []
    for event in after(kill(0, 1), kill(2), hosts=9)(events.Event):
        margin.take(event)
        said.append(margin.hosts)
    assert [count for count, _ in itertools.groupby(said)] == [None, 3, 2, 1, 2, 1, 2]
