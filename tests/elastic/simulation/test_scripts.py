"""Scripts in particular situations, with one leader and with any."""

import asyncio

import pytest

from meshift.elastic.controller.forming import Forming
from meshift.elastic.controller.input_records import InputRecords
from meshift.elastic.protocol import messages
from meshift.elastic.protocol.failure import Cause, Failed, Failure
from meshift.runs import events
from tests.elastic.simulation.judge import Judge
from tests.elastic.simulation.machines import Machine
from tests.elastic.simulation.rendezvous import Rendezvous
from tests.elastic.simulation.scenario import Run, play
from tests.elastic.simulation.scripts import Exit, Loop, Script, Slip

pytestmark = pytest.mark.parametrize("kind", [Run, Rendezvous])
CALM = {"hosts": 3, "devices_per_host": 1, "min_hosts": 1, "snapshot_copies": 2}
CALM |= {"snapshot_every": 4, "checkpoint_every": None}
LOOPS = (
    Loop(4, Exit.BREAK_BEFORE_STEP, 3, shuffles=True),
    Loop(9, Exit.BREAK_AFTER_COMMIT, 0.1, shuffles=True),
    Loop(14, Exit.RUNS_OUT, 3, shuffles=True),
    Loop(20),
)


def story(kind, script, acts=(), hangs=False, **options):
    """Does each act once the job has got to its step, and goes on until the job ends."""

    async def tell(run):
        run.collectives_hang, waiting = hangs, dict(acts)
        run.start()
        for _ in range(10_000):
            if run.judge.events and isinstance(run.judge.events[-1], events.End):
                break
            waiting.pop(run.judge.furthest, bool)(run)
            await asyncio.sleep(0.05)
        await run.go_on(1)

    run = play(0, tell, kind, program=script, **CALM | options)
    assert not run.judge.violations and not run.judge.unchecked
    return lambda kind: [event for event in run.judge.events if isinstance(event, kind)]


def last_host(run):
    return [one for one in run.cluster.machines.values() if not one.is_dead and one.workers][-1]


def kill(run):
    last_host(run).die()


def crash(run):
    last_host(run).workers[0].crash()


def notice(run):
    last_host(run).give_notice()


def join(run):
    run.add_machine()


def later(seconds, act, run):
    asyncio.get_running_loop().call_later(seconds, act, run)


def ask_for(mesh):
    return lambda run: run.command(messages.ChangeMesh(mesh))


def test_loop_end_is_saved_from_the_workers_if_its_snapshot_is_damaged(kind, monkeypatch):
    write, spoilt, step = Machine.write, [], LOOPS[0].end

    async def find_damage(machine, asked, shards):
        snapshot = asked.holding.snapshot
        if snapshot.step == step and not spoilt:
            spoilt.append(snapshot.serial)
            machine.judge.found_damaged.add(snapshot.serial)
            raise Failed(Failure(Cause.PEER, "It is damaged.", damaged=snapshot.serial))
        return await write(machine, asked, shards)

    monkeypatch.setattr(Machine, "write", find_damage)
    of = story(kind, Script(LOOPS, None, 1), snapshot_every=0)
    assert spoilt and step in [saved.step for saved in of(events.CheckpointSaved)]


@pytest.mark.parametrize("every", [4, 0])
@pytest.mark.parametrize("step", [9, 14])
def test_hosts_that_leave_at_the_end_of_a_loop_change_no_loss(kind, step, every):
    options = {"snapshot_every": every, "checkpoint_every": every and None}
    of = story(kind, Script(LOOPS), {step - 1: notice, 17: notice}, **options)
    assert [one.step for one in of(events.Step)] == [*range(20)]
    assert len(of(events.WorldFormed)) == 3 and of(events.End)[0].status == "finished"


@pytest.mark.parametrize("closes_over_mesh", [False, True])
def test_each_change_of_mesh_is_made_once_though_it_wakes_idle_hosts(kind, closes_over_mesh):
    script = Script((Loop(20),), closes_over_mesh=closes_over_mesh)
    planned = ((2, "fsdp=1"), (4, "fsdp=2"), (7, "fsdp=1"))
    of = story(kind, script, {10: ask_for("fsdp=3")}, remesh=planned)
    changes = [(one.step, one.to) for one in of(events.Remesh)]
    assert changes[:3] == [*planned] and [mesh for _, mesh in changes[3:]] == ["fsdp=3"]
    assert of(events.End)[0].status == "finished"


@pytest.mark.parametrize("act", [kill, crash, notice, join])
@pytest.mark.parametrize("step", [5, 11])
def test_generator_that_is_not_tracked_stops_the_job_with_its_state_saved(kind, step, act):
    of = story(kind, Script(LOOPS, Slip.UNTRACKED), {step: act})
    stopped_at, end = of(events.WorldFormed)[1].step, of(events.End)[0]
    assert f"Step {stopped_at} got other input" in end.message
    assert of(events.CheckpointSaved)[-1].step == stopped_at >= step - 3


@pytest.mark.parametrize("hangs", [False, True], ids=["aborts", "hangs"])
@pytest.mark.parametrize("ahead", [0, 3])
@pytest.mark.parametrize(("slip", "step"), [(Slip.CALL_IN_STEP, 6), (Slip.CALL_AFTER_LOOP, 14)])
def test_call_on_one_host_is_named_within_seconds(kind, slip, step, ahead, hangs):
    of = story(kind, Script(LOOPS, slip, step, ahead), hangs=hangs)
    end, first = of(events.End)[0], of(events.WorldFormed)[0].hosts[0]
    assert f"At step {step}, train.py:99 called sample on host {first}, and not" in end.message
    assert of(events.CheckpointSaved)[-1].step == step and not of(events.HostLost)
    assert end.time - next(one.time for one in of(events.Step) if one.step == step - 1) < 30


def test_step_that_a_break_left_is_checked_in_the_next_loop(kind):
    of = story(kind, Script(LOOPS, Slip.UNTRACKED), {6: kill}, checkpoint_every=0)
    assert "Step 4 got other input" in of(events.End)[0].message


def test_end_of_a_loop_is_saved_though_it_comes_while_a_host_leaves(kind):
    loops = (Loop(3, Exit.BREAK_BEFORE_STEP), Loop(4), Loop(8))
    of = story(kind, Script(loops), {3: lambda run: later(1, notice, run)}, snapshot_every=50)
    assert [one.step for one in of(events.CheckpointSaved)] == [3, 4, 8]


def test_input_that_a_resumed_job_learns_is_kept_for_the_next_resume(kind):
    def wipe_out(run):
        for machine in [*run.cluster.machines.values()]:
            machine.die()

    async def tell(run):
        run.start()
        for step in (3, 7):
            while run.judge.furthest < step or not run.disk.saved:
                await run.go_on(0.5)
            wipe_out(run)
        while not run.refusals and not run.judge.violations:
            await run.go_on(4)

    script = Script((Loop(3, seconds=20), Loop(20)), Slip.UNTRACKED)
    run = play(0, tell, kind, program=script, **CALM)
    assert (run.judge.violations, run.judge.unchecked) == ([], 1)


def test_change_that_wakes_hosts_at_the_end_of_a_loop_costs_no_step(kind):
    planned = ((2, "fsdp=1"), (5, "fsdp=3"))
    of = story(kind, Script((Loop(5), Loop(8))), remesh=planned, checkpoint_every=0)
    assert [(one.step, one.to) for one in of(events.Remesh)] == [*planned]
    assert [one.step for one in of(events.Step)] == [*range(8)]


def test_pause_lasts_until_the_first_step_gets_to_work(kind):
    of = story(kind, Script((Loop(12),), warm_up=4), {6: kill})
    (recovery,), world = of(events.Remesh), of(events.WorldFormed)[1]
    assert 4 < recovery.time - world.time < 5 and recovery.pause_s > 4


def test_snapshot_that_is_lost_while_a_world_forms_fails_no_check_of_the_input(kind, monkeypatch):
    choose = Forming._choose_mesh

    async def losing(forming, world, **named):
        if world.generation in (1, 2):
            forming.snapshots.catalog._stored.remove(forming.snapshots.catalog.best())
        return await choose(forming, world, **named)

    monkeypatch.setattr(Forming, "_choose_mesh", losing)
    monkeypatch.setattr(Judge, "best_step", lambda _: 0)
    of = story(kind, Script((Loop(20),)), {7: crash, 15: crash}, snapshot_every=3)
    assert [one.step for one in of(events.WorldFormed)] == [0, 3, 9]
    assert of(events.End)[-1].status is events.Outcome.FINISHED


def test_unchecked_snapshot_serves_after_all_if_the_one_before_is_damaged(kind, monkeypatch):
    def damage_and_kill(run):
        for machine in run.cluster.machines.values():
            for snapshot, _ in machine.slots.values():
                if snapshot.step == 4:
                    machine.rotten |= {(snapshot.serial, one) for one in snapshot.hosts}
        kill(run)

    monkeypatch.setattr(
        InputRecords,
        "of",
        lambda _, step: events.StepInput(step=step, program=1) if step < 8 else None,
    )
    monkeypatch.setattr(Judge, "steps_unchecked", lambda *_: None)
    of = story(kind, Script((Loop(14),)), {10: damage_and_kill}, checkpoint_every=0)
    assert [one.step for one in of(events.WorldFormed)] == [0, 8]
