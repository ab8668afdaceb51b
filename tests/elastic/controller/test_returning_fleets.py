"""A job's first world, when fewer machines come than `--hosts` asks for."""

import asyncio

import pytest

from meshift.elastic.controller.decide import devices_of
from meshift.elastic.protocol import messages
from meshift.errors import LayoutError
from meshift.runs import events
from tests.elastic.controller.test_fleets import DEFAULTS, fleet, slowed, up
from tests.elastic.controller.test_situations import warnings
from tests.elastic.simulation.machines import Worker
from tests.elastic.simulation.rendezvous import Rendezvous
from tests.elastic.simulation.scenario import play


@pytest.fixture(params=["memory", "mesh"])
def needs_three(request, monkeypatch):
    """A job that fewer than three devices cannot run."""
    survey = Worker._Survey

    async def describe(worker, _):
        return messages.Devices(1, "cpu", worker.rank, 100)

    async def compile_(worker, asked):
        return messages.CompiledStep({"step": b"code"}, memory=300 // devices_of(asked.mesh))

    async def refuse(worker, asked):
        if devices_of(asked.mesh) < 3:
            raise LayoutError("w does not fit.")
        return await survey(worker, asked)

    if request.param == "memory":
        monkeypatch.setattr(Worker, "_Describe", describe)
        monkeypatch.setattr(Worker, "_Compile", compile_)
    else:
        monkeypatch.setattr(Worker, "_Survey", refuse)


def test_fleet_that_trickles_back_twice_waits_until_it_can_hold_the_job(needs_three):
    async def script(run):
        for _ in range(2):
            await asyncio.sleep(120)
            for machine in up(run):
                machine.die()
            for _ in range(3):
                run.add_machine()
                await asyncio.sleep(100)

    _, of = fleet(script, hosts=5)
    worlds = [(len(world.hosts), world.source) for world in of(events.WorldFormed)]
    assert worlds == [(5, "init"), (3, "checkpoint"), (3, "checkpoint")] and not of(events.End)
    assert warnings(of).count("cannot go on with") == 4
    assert [one.min_hosts for one in of(events.Waiting)][-2:] == [2, 3]


def early(script, **options):
    """Runs `script(run)` on a job that is still forming its first world."""

    async def whole(run):
        run.start()
        await asyncio.sleep(10)
        await script(run)
        await asyncio.sleep(120)

    judge = play(0, whole, Rendezvous, **DEFAULTS | options).judge
    assert not judge.violations
    return lambda kind: [event for event in judge.events if isinstance(event, kind)]


def test_new_job_that_has_lost_a_host_it_needs_waits_for_another(monkeypatch, needs_three):
    slowed(monkeypatch, Worker, "_Prepare", 20)

    async def script(run):
        up(run)[-1].die()
        await asyncio.sleep(120)
        run.add_machine()

    of = early(script, hosts=3)
    assert [len(world.hosts) for world in of(events.WorldFormed)] == [3] and not of(events.End)


def test_job_that_began_on_the_first_machine_takes_those_that_have_come_since(
    monkeypatch, needs_three
):
    slowed(monkeypatch, Worker, "_Prepare", 20)

    async def script(run):
        for _ in range(3):
            run.add_machine()

    of = early(script, hosts=1)
    assert [len(world.hosts) for world in of(events.WorldFormed)] == [4] and not of(events.End)


def test_job_that_all_its_hosts_cannot_hold_ends_with_the_reason(needs_three):
    async def whole(run):
        run.start()
        await asyncio.sleep(60)

    judge = play(0, whole, Rendezvous, **DEFAULTS | {"hosts": 2}).judge
    (end,) = (event for event in judge.events if isinstance(event, events.End))
    assert "w does not fit" in end.message or "Add hosts" in end.message


def test_fleet_that_goes_before_the_first_step_need_not_come_back_whole(monkeypatch):
    slowed(monkeypatch, Worker, "_Prepare", 20)

    async def script(run):
        for machine in up(run):
            machine.die()
        for _ in range(3):
            run.add_machine()

    of = early(script, hosts=4)
    assert [len(world.hosts) for world in of(events.WorldFormed)] == [3] and of(events.Step)
