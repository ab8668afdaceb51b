"""What spot fleets do to a job at its default settings, with simulated hosts."""

import asyncio
import itertools
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshift.elastic.controller.checkpoint_interval import period
from meshift.elastic.controller.compile_ahead import likely_losses
from meshift.elastic.job import Options
from meshift.elastic.keeper.keeper import Keeper
from meshift.elastic.protocol.dispersal import Dispersal
from meshift.options import JobOptions
from meshift.runs import events
from tests.elastic.controller.test_situations import warnings
from tests.elastic.simulation import machines, rendezvous, scenario
from tests.elastic.simulation.clock import NEVER
from tests.elastic.simulation.machines import Machine, Worker
from tests.elastic.simulation.rendezvous import Rendezvous
from tests.elastic.simulation.scenario import Run, play

DEFAULTS = {"devices_per_host": 1, "min_hosts": 1, "scripted": False, "snapshot_copies": None}
DEFAULTS |= dict.fromkeys(["snapshot_every", "checkpoint_every"])


def fleet(script, kind=Rendezvous, **options):
    """Runs `script(run)` on a job that has trained for a minute."""

    async def whole(run):
        run.start()
        await asyncio.sleep(60)
        await script(run)

    run = play(0, whole, kind, **DEFAULTS | options)
    assert not run.judge.violations
    return run, lambda kind: [event for event in run.judge.events if isinstance(event, kind)]


def up(run):
    """The machines, with the leader's first."""
    found = [machine for machine in run.cluster.machines.values() if not machine.is_dead]
    return sorted(
        found, key=lambda one: isinstance(run, Rendezvous) and one is not run.leader.site.machine
    )


def reclaim(machine, seconds=10):
    machine.give_notice()
    asyncio.get_running_loop().call_later(seconds, machine.die)


def slowed(monkeypatch, owner, name, seconds):
    usual = getattr(owner, name)

    async def slow(*arguments):
        await asyncio.sleep(seconds)
        return await usual(*arguments)

    monkeypatch.setattr(owner, name, slow)


@given(st.floats(0, 300), st.floats(0, 30))
def test_work_at_stake_is_two_minutes_or_ten_writes_and_never_more_than_ten_minutes_apart(
    write_s, step_s
):
    apart = period(write_s, step_s)
    assert apart + step_s + write_s <= max(120, 10 * write_s) and 45 <= apart <= 600


@pytest.mark.parametrize(("write_s", "most"), [(0, 120), (8, 120), (30, 330)])
def test_loss_of_every_host_would_cost_little_at_any_time(monkeypatch, write_s, most):
    slowed(monkeypatch, Machine, "write", write_s)
    _, of = fleet(lambda _: asyncio.sleep(900), hosts=3)
    reached = {0: of(events.Step)[0].time} | {e.step + 1: e.time for e in of(events.Step)}
    saves = of(events.CheckpointSaved)
    pairs = zip([0, *(saved.step for saved in saves)], saves, strict=False)
    at_stake = [saved.time - reached[before] for before, saved in pairs]
    assert most * 0.7 < max(at_stake) <= most and 960 - saves[-1].time < most


def test_job_gets_on_although_its_whole_fleet_goes_every_five_minutes():
    async def script(run):
        for _ in range(4):
            for machine in up(run):
                machine.die()
            await run.go_on(0)
            await asyncio.sleep(300)

    _, of = fleet(script, hosts=3)
    starts = [world.step for world in of(events.WorldFormed)][1:]
    assert len(starts) == 4 and all(b - a > 60 for a, b in itertools.pairwise(starts))


@pytest.mark.parametrize("leader_at", [0, 1, 3])
def test_wave_of_notices_leaves_a_checkpoint_of_the_last_step(monkeypatch, leader_at):
    slowed(monkeypatch, Worker, "_Prepare", 20)

    async def script(run):
        leader, *others = up(run)
        others.insert(leader_at, leader)
        for machine in others:
            reclaim(machine)
            await asyncio.sleep(2)
        await asyncio.sleep(20)

    run, of = fleet(script, hosts=4)
    assert max(run.disk.saved) == of(events.Step)[-1].step + 1 > 5


@pytest.mark.parametrize("kind", [Run, Rendezvous])
@pytest.mark.parametrize("checkpoint_every", [None, 0])
def test_notices_while_the_next_world_forms_cost_no_step(monkeypatch, kind, checkpoint_every):
    async def script(run):
        slowed(monkeypatch, Worker, "_Connect", 20)
        *_, first, second, third = up(run)
        reclaim(first)
        await asyncio.sleep(8)
        reclaim(second)
        reclaim(third)
        await asyncio.sleep(90)

    _, of = fleet(script, kind, hosts=4, checkpoint_every=checkpoint_every)
    (change,) = of(events.Remesh)
    assert (change.hosts, change.steps_lost) == (1, 0) and change.step > 5
    assert [lost.cause for lost in of(events.HostLost)] == ["notice"] * 3


@pytest.mark.parametrize("who", [0, -1])
def test_notice_brings_the_next_checkpoint_forward(who):
    async def script(run):
        reclaim(up(run)[who])
        await asyncio.sleep(20)

    _, of = fleet(script, hosts=6)
    assert [saved.step for saved in of(events.CheckpointSaved)] == [of(events.Remesh)[0].step]


def test_loss_brings_a_checkpoint_forward_while_the_state_is_exposed(monkeypatch):
    async def script(run):
        slowed(monkeypatch, Worker, "_Connect", 30)
        up(run)[-1].die()
        await asyncio.sleep(15)

    run, of = fleet(script, hosts=3)
    assert run.disk.saved == {of(events.SnapshotTaken)[-1].step} != {0}


def test_host_that_hangs_with_notice_is_not_waited_for_nor_told_that_no_step_is_lost():
    async def script(run):
        machine = up(run)[-1]
        machine.workers[0].fate_in_step = "hang"
        await asyncio.sleep(5)
        reclaim(machine, NEVER)
        await asyncio.sleep(25)

    run, of = fleet(script, hosts=3, snapshot_every=1000, step_timeout=600)
    (change,) = of(events.Remesh)
    assert change.steps_lost > 0 and "No step ended within 10 s" in warnings(of)
    assert "has left the job, which goes on from its last" in "".join(run.story)


def test_host_with_notice_after_steps_were_lost_is_not_told_that_none_is(monkeypatch):
    async def script(run):
        slowed(monkeypatch, Worker, "_Connect", 20)
        *_, first, second = up(run)
        first.die()
        await asyncio.sleep(5)
        reclaim(second)
        await asyncio.sleep(60)

    run, of = fleet(script, hosts=6, snapshot_every=1000)
    said = "".join(run.story)
    assert of(events.Remesh)[0].steps_lost and "has left the job" in said
    assert "no step is lost" not in said


@pytest.mark.parametrize(
    ("domains", "can_lose", "expected"),
    [((), 1, [2]), ((), 4, [2, 3, 4]), ((0, 0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 3), 4, [3, 2, 4])],
)
def test_a_whole_domain_is_the_likeliest_loss_and_then_the_smaller_ones(
    domains, can_lose, expected
):
    assert likely_losses(Dispersal(tuple(range(12)), can_lose, domains)) == expected


@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_bursts_that_take_the_leader_too_find_their_steps_compiled(monkeypatch, count):
    slowed(monkeypatch, Worker, "_Compile", 10)

    async def script(run):
        await asyncio.sleep(30)
        for _ in range(2):
            for machine in up(run)[:count]:
                machine.die()
            await asyncio.sleep(40)
            await run.trains_on()
            await asyncio.sleep(60)

    _, of = fleet(script, hosts=12)
    losses = [change for change in of(events.Remesh) if change.reason == "host_lost"]
    assert [change.hosts for change in losses] == [12 - count] * 2
    assert len(of(events.Leader)) == 3 and max(one.compile_s for one in of(events.Remesh)) < 1
    meshes = [compiled.mesh for compiled in of(events.Compiled)]
    assert meshes[:2] == ["fsdp=12", "fsdp=11"] and len({*meshes}) == len(meshes)


@pytest.fixture
def real_times(monkeypatch):
    """The ticks, beats and timeouts of a real job, which the simulation makes coarser."""
    for module in (scenario, rendezvous):
        monkeypatch.setattr(module, "DEADLINES", replace(scenario.DEADLINES, tick=0.1))
    monkeypatch.setattr(rendezvous, "TIMEOUT", 20)

    def keeper(*arguments, own_job, **_):
        made = Keeper(*arguments, timeout=20, beat=0.5, own_job=own_job)
        made.naps = 10
        return made

    monkeypatch.setattr(machines, "Keeper", keeper)
    usual = Options.of(JobOptions())
    return {"host_timeout": usual.host_timeout, "vouched_timeout": usual.vouched_timeout}


@pytest.mark.parametrize(
    ("hosts", "silent", "least", "most"),
    [
        (3, [2], 4, 6),
        (6, [4, 5], 4, 6),
        (3, [0], 4, 7),
        (6, [0, 5], 4, 12),
        (18, [0, 3, 6], 4, 12),
        (2, [1], 19, 22),
        (4, [2, 3], 19, 22),
    ],
)
def test_silence_costs_five_seconds_where_most_hosts_can_vouch(
    real_times, hosts, silent, least, most
):
    async def script(run):
        for at in silent:
            up(run)[at].cable.down_until = NEVER
        await asyncio.sleep(30)

    _, of = fleet(script, hosts=hosts, **real_times)
    lost = of(events.HostLost)
    assert [one.cause for one in lost] == ["silent"] * len(silent)
    assert all(least < one.time - 60 < most for one in lost)


def test_compile_that_a_second_silent_host_cuts_short_counts_as_compiling(real_times, monkeypatch):
    async def script(run):
        slowed(monkeypatch, Worker, "_Compile", 30)
        for lost in (5, 1):
            for machine in up(run)[-lost:]:
                machine.cable.down_until = NEVER
                machine.die()
            await asyncio.sleep(20)
        await asyncio.sleep(30)

    _, of = fleet(script, hosts=12, racks=1, **real_times)
    (pause,) = of(events.Remesh)
    assert pause.hosts == 6 and pause.detect_s < 13 and pause.compile_s > 40


def test_host_timeout_that_the_user_gives_holds():
    given = Options.of(JobOptions(host_timeout=20))
    assert (given.host_timeout, given.vouched_timeout) == (20, None)


@pytest.mark.parametrize("who", [0, -1])
def test_short_freezes_and_a_host_that_still_answers_cost_no_host(real_times, monkeypatch, who):
    async def script(run):
        for _ in range(3):
            up(run)[who].freeze(3.5)
            await asyncio.sleep(12)
        for machine in up(run):
            machine.freeze(15)
        await asyncio.sleep(20)
        up(run)[-1].cable.loses = 24  # Its heartbeats, for twelve seconds.
        await asyncio.sleep(15)

    _, of = fleet(script, hosts=3, **real_times)
    assert not of(events.HostLost) and len(of(events.Leader)) == 1


@pytest.mark.parametrize(
    ("who", "stopped", "min_hosts", "left"),
    [(-1, 0.8, 1, 2), (0, 0.8, 2, 2), (-1, 0.8, 3, 3), (-1, 0.4, 1, 3)],
)
def test_host_that_costs_more_than_it_adds_is_let_go(real_times, who, stopped, min_hosts, left):
    async def script(run):
        machine = up(run)[who]
        for _ in range(40):
            machine.is_dead or machine.freeze(stopped)
            await asyncio.sleep(1)

    _, of = fleet(script, hosts=3, min_hosts=min_hosts, **real_times)
    assert len(of(events.WorldFormed)[-1].hosts) == left and "stands still" in warnings(of)
    assert not any(change.steps_lost for change in of(events.Remesh))


def test_save_goes_on_from_the_new_hosts_copy_once_the_first_is_no_longer_whole():
    async def script(run):
        checkpointing, snapshots = run.controller.checkpointing, run.controller.snapshots
        first, *_ = up(run)
        await snapshots.settle()
        stored, snapshots.every = snapshots.catalog.best(), 10**6
        for machine in (first, up(run)[1]):
            machine.die()
            await asyncio.sleep(30)
        assert not snapshots.catalog.is_whole(stored) and checkpointing.lacks(stored.step)
        await checkpointing.save(stored)
        assert run.disk.saved == {stored.step}

    fleet(script, Run, hosts=4, snapshot_every=5, checkpoint_every=0)


def test_first_snapshots_which_fill_new_pages_do_not_put_off_the_next(monkeypatch):
    store, warm = Worker._store, set()

    async def slow_at_first(worker, snapshot, *rest):
        if (slot := (worker.machine, snapshot.slot)) not in warm:
            warm.add(slot)
            await asyncio.sleep(8)
        return await store(worker, snapshot, *rest)

    monkeypatch.setattr(Worker, "_store", slow_at_first)
    _, of = fleet(lambda _: asyncio.sleep(40), Run, hosts=3)
    steps = [one.step for one in of(events.SnapshotTaken)]
    assert len(steps) > 4 and max(b - a for a, b in itertools.pairwise(steps)) <= 9


@pytest.mark.parametrize("into_the_write", [0.5, 1.5])
def test_checkpoint_that_ends_during_the_next_snapshot_leaves_it_its_frozen_leaves(
    monkeypatch, into_the_write
):
    slowed(monkeypatch, Worker, "_store", 1)

    async def script(run):
        run.start()
        run.disk.freezes = True
        while not run.disk.partial:
            await asyncio.sleep(0.05)
        await asyncio.sleep(into_the_write)
        for machine in up(run):
            machine.give_notice()
        await asyncio.wait([run.job])
        assert max(run.disk.saved) == run.judge.furthest

    options = DEFAULTS | {"hosts": 3, "snapshot_every": 0, "checkpoint_every": 5}
    assert not play(0, script, **options).judge.violations
