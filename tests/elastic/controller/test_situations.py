"""What the controller does in particular situations, with simulated hosts."""

import asyncio
from dataclasses import replace

import pytest

from meshift.elastic.keeper.keeper import Call
from meshift.elastic.protocol import messages
from meshift.elastic.protocol.failure import Cause, Failed, Failure
from meshift.errors import LayoutError, MeshiftError
from meshift.notation import parse_mesh
from meshift.runs import events
from tests.elastic import tiny
from tests.elastic.simulation import scenario
from tests.elastic.simulation.machines import Worker, sharded
from tests.elastic.simulation.scenario import play

CALM = {"devices_per_host": 1, "min_hosts": 1, "snapshot_every": 2, "snapshot_copies": 2}


def story(*acts, seconds=60, **options):
    """Does each act in turn, with time before and after. Gives a way to look up the events."""

    async def script(run):
        run.start()
        for act in acts:
            await asyncio.sleep(seconds)
            act(run)
        await asyncio.sleep(seconds)

    run = play(0, script, **CALM | {"checkpoint_every": None} | options)
    assert not run.judge.violations
    return lambda kind: [event for event in run.judge.events if isinstance(event, kind)]


def kill(*hosts):
    return lambda run: [run.cluster.machines[host].die() for host in hosts]


def join(run):
    run.command(messages.AddHost(wait=False))


def warnings(of):
    return "\n".join(event.message for event in of(events.Warned))


def meshes(of):
    return [world.mesh for world in of(events.WorldFormed)]


@pytest.fixture
def answers(monkeypatch):
    """Has workers answer a kind of request with `change(worker, request, usual answer)`."""

    def patch(kind, change):
        usual = getattr(Worker, f"_{kind.__name__}")

        async def answer(worker, request):
            return change(worker, request, await usual(worker, request))

        monkeypatch.setattr(Worker, f"_{kind.__name__}", answer)

    return patch


def test_of_the_largest_meshes_the_one_with_least_state_is_taken_until_the_named_one_fits():
    of = story(kill(1), join, hosts=4, devices_per_host=2, mesh="data=2,fsdp=4")
    assert meshes(of) == ["data=2,fsdp=4", "data=1,fsdp=6", "data=2,fsdp=4"]
    assert not warnings(of)


def test_devices_that_the_job_cannot_use_are_named(answers):
    def refuse(worker, request, usual):
        if 4096 % parse_mesh(request.mesh)["fsdp"]:
            raise LayoutError("w does not fit. Pad it.")
        return usual

    answers(messages.Survey, refuse)
    of = story(kill(1), hosts=4, devices_per_host=2)
    assert meshes(of) == ["fsdp=8", "fsdp=4"]
    idle = of(events.WorldFormed)[-1].hosts[-1]
    assert f"leaves 2 devices idle, of host {idle}." in warnings(of) and "Pad it" in warnings(of)


def test_own_choice_of_mesh_wins_unless_it_cannot_be_used():
    of = story(kill(0), kill(1), kill(2), hosts=6, choose_mesh={5: "fsdp=2", 4: "fsdp=8"}.get)
    assert meshes(of) == ["fsdp=6", "fsdp=2", "fsdp=2", "fsdp=2"]
    assert len(of(events.Warned)) == 1 and "choose_mesh(4) is ignored" in warnings(of)


@pytest.mark.parametrize(("slowness", "named"), [(2, 0), (4, 1)])
def test_host_whose_devices_are_much_slower_is_named_once(slowness, named):
    def slow_down(run):
        run.cluster.machines[1].slowness = slowness

    said = warnings(story(slow_down, seconds=200, hosts=3))
    assert said.count("Host 1 is much slower") == said.count("4.0 times as long") == named


def test_keepers_spread_the_state_after_a_loss_while_training_goes_on():
    of = story(kill(0), hosts=3, snapshot_every=1000, checkpoint_every=0)
    (recovery,), (protected,), (first, again) = map(
        of, (events.Remesh, events.Protected, events.SnapshotTaken)
    )
    assert first.stall_s > again.stall_s == 0 and again.step == protected.step == recovery.step


def test_growth_to_a_new_size_is_compiled_ahead_and_copies_the_state_once():
    of = story(join, hosts=3, snapshot_every=1000, checkpoint_every=0)
    (growth,), (protected,) = of(events.Remesh), of(events.Protected)
    assert (growth.to, growth.steps_lost) == ("fsdp=4", 0) and growth.compile_s < 0.1
    assert [taken.step for taken in of(events.SnapshotTaken)] == [0, growth.step]
    assert protected.hosts == of(events.WorldFormed)[-1].hosts


def test_host_joins_though_no_step_can_be_compiled_ahead(answers):
    def refuse(worker, request, usual):
        if request.is_trial:
            raise Failed(Failure(Cause.BACKEND, "The device is busy."))
        return usual

    answers(messages.Connect, refuse)
    of = story(join, hosts=2)
    assert meshes(of) == ["fsdp=2", "fsdp=3"] and not warnings(of) and not of(events.HostLost)


def test_steps_for_one_and_two_hosts_fewer_are_compiled_ahead():
    def compiled(**options):
        return [event.mesh for event in story(hosts=4, **options)(events.Compiled)]

    assert compiled() == ["fsdp=4", "fsdp=3", "fsdp=2"]
    assert compiled(min_hosts=3) == ["fsdp=4", "fsdp=3"]


def test_snapshots_come_more_often_in_a_job_that_has_failed():
    def late_snapshots(act):
        of = story(*[act] * 8, hosts=3, snapshot_every=None, seconds=100)
        since = of(events.Step)[-1].step - 25
        return sum(taken.step > since for taken in of(events.SnapshotTaken))

    def crash(run):
        run.cluster.machines[0].workers[0].crash()

    assert late_snapshots(crash) > 1.5 * late_snapshots(bool) > 0


def test_survivors_take_the_ranks_whose_shards_they_hold():
    of = story(kill(0), join, hosts=4)
    # The last quarter lies within the last third, so the newcomer goes in the middle.
    assert of(events.WorldFormed)[-1].hosts in [(1, 4, 2, 3), (1, 2, 4, 3)]
    _, recovery = of(events.Remesh)
    assert recovery.bytes_between_hosts <= recovery.bytes_in_rank_order


def test_job_that_would_not_fit_fewer_hosts_warns_then_saves_and_waits(answers):
    def needs(worker, request, usual):
        return messages.CompiledStep({}, "", sharded(request.mesh).bytes_per_device)

    answers(messages.Compile, needs)
    of = story(kill(0), join, hosts=3, hbm=6000, remesh=((5, "fsdp=1"),), checkpoint_every=0)
    early = [event.message for event in of(events.Warned)][:2]
    assert "at step 5 is left out" in early[0] and "not ready for the loss of a host" in early[1]
    assert "needs 8.0 KiB" in early[1] and not of(events.Standby)
    (saved,), (waiting,), (back,) = map(of, (events.CheckpointSaved, events.Waiting, events.Remesh))
    assert saved.step == waiting.step == back.step > 0 and waiting.min_hosts == 3
    assert meshes(of) == ["fsdp=3"] * 2


def test_first_mesh_that_does_not_fit_is_refused_before_step_0(answers):
    answers(messages.Compile, lambda *_: messages.CompiledStep({}, "", 2048))
    of = story(hosts=2, hbm=1024)
    assert "needs 2.0 KiB of memory" in of(events.End)[0].message and not of(events.Step)


def test_hosts_that_run_out_of_memory_after_a_loss_save_and_wait(answers):
    def exhaust(worker, request, usual):
        if len(request.hosts) < 3:
            raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return usual

    answers(messages.FromSnapshot, exhaust)
    of = story(kill(0), hosts=3)
    assert of(events.CheckpointSaved)[0].step == of(events.Waiting)[0].step > 0


def test_second_death_during_a_recovery_names_the_steps_lost():
    def both(run):
        kill(0)(run)
        asyncio.get_running_loop().call_later(0.1, kill(1), run)

    of = story(both, hosts=3)
    (recovery,) = of(events.Remesh)
    assert f"back to step 0, with {recovery.steps_lost} steps lost" in warnings(of)
    assert recovery.steps_lost > 9


def test_ranks_follow_a_tpu_slice_which_forms_again_only_once_it_is_whole(answers):
    def reversed_(worker, request, usual):
        worker.rank = worker.count - 1 - worker.rank
        return messages.Devices(1, "tpu", worker.rank, None)

    answers(messages.Describe, reversed_)
    of = story(kill(0), join, hosts=3)
    first, second = of(events.WorldFormed)
    assert first.hosts == (2, 1, 0) and len(second.hosts) == 3
    assert of(events.CheckpointSaved)[0].step == of(events.Waiting)[0].step == second.step > 0


def test_newcomer_without_a_back_end_is_turned_away_and_costs_no_step():
    def unfit(run):
        run.cluster.machines[run.controller.roster.launch().number].is_unfit = True

    of = story(unfit, hosts=2)
    assert [(e.host, e.cause) for e in of(events.HostLost)] == [(2, "unfit")]
    assert of(events.Remesh)[0].steps_lost == 0 and of(events.Step)[-1].step > 40


def test_host_whose_worker_outlives_sigkill_is_dropped():
    def wedge(run):
        worker = run.cluster.machines[1].workers[0]
        worker.fate_in_step, worker.immortal = "hang", True

    of = story(wedge, hosts=3, seconds=90)
    assert [(e.host, e.cause) for e in of(events.HostLost)] == [(1, "device")]
    assert "No step ended within 40 s" in warnings(of) and meshes(of) == ["fsdp=3", "fsdp=2"]


def test_step_that_hangs_is_found_while_other_things_keep_happening():
    def hang_and_stir(run):
        async def stir():
            while True:
                await asyncio.sleep(10)
                run.controller.context.changed.set()

        run.cluster.machines[1].workers[0].fate_in_step = "hang"
        run.controller.world.spawn(stir())

    of = story(hang_and_stir, hosts=3, seconds=90, snapshot_every=1000)
    assert "No step ended within 40 s" in warnings(of) and meshes(of) == ["fsdp=3"] * 2


def test_worker_that_xla_aborts_on_a_device_fault_costs_its_host():
    def abort(run):
        worker = run.cluster.machines[1].workers[0]
        worker.ending = messages.WorkerExit(-6, tail=f"F0000 cuda_stream.cc] {tiny.ECC}")
        # Its peers notice first.
        worker.world.lose_member()

    of = story(abort, hosts=3)
    assert [(e.host, e.cause) for e in of(events.HostLost)] == [(1, "device")]


def test_job_whose_workers_never_hear_of_a_stop_stops_all_the_same():
    def stop_unheard(run):
        run.cluster.machines[0].cable.loses = 1
        run.controller.stop("SIGTERM")

    of = story(stop_unheard, hosts=1, snapshot_every=10**6)
    assert "did not halt within 40 s" in warnings(of)


def test_host_that_joins_in_vain_is_named():
    of = story(join, hosts=2, mesh="fsdp=1,tensor=2")
    assert meshes(of) == ["fsdp=1,tensor=2"] * 2 and "leaves 1 device idle" in warnings(of)


def test_hosts_are_evened_out_if_the_back_end_wants_them_alike(answers):
    def connect(worker, request, usual):
        worker.devices = request.devices or (3 if worker.machine.number == 1 else 4)
        worker.alike = bool(request.devices)
        return usual

    def init(worker, request, usual):
        if not worker.alike:
            raise Failed(Failure(Cause.PROGRAM, "Inconsistent device counts"))
        worker.cluster.devices = worker.devices
        return usual

    answers(messages.Connect, connect)
    answers(
        messages.Describe,
        lambda worker, *_: messages.Devices(worker.devices, "gpu", worker.rank, None),
    )
    answers(messages.FromInit, init)
    of = story(hosts=3, devices_per_host=None)
    assert meshes(of) == ["fsdp=9"] and "each now uses 3" in warnings(of)


def test_slow_function_gets_a_warning_and_is_no_stuck_step():
    def slow_batch(run):
        worker = run.cluster.machines[1].workers[0]
        worker.fate_in_step, worker.calls = "hang", lambda: [Call(messages.UserCode.BATCH, 1)]

    of = story(slow_batch, hosts=2, seconds=100)
    assert warnings(of).startswith("batch on host 1 has run for more than 60 s")
    assert len(of(events.Warned)) == len(of(events.WorldFormed)) == 1


def test_error_that_comes_before_a_hosts_notice_costs_only_that_host(answers, monkeypatch):
    monkeypatch.setattr(scenario, "DEADLINES", replace(scenario.DEADLINES, late_notice=8))
    signalled = set()

    def load(worker, request, usual):
        if worker.machine.number in signalled:
            signalled.clear()
            machine, loop = worker.machine, asyncio.get_running_loop()
            machine.process.soon(loop.call_later, 5, machine.give_notice)
            raise RuntimeError("DataLoader worker is killed")
        return usual

    answers(messages.Prefetch, load)
    of = story(lambda _: signalled.add(1), lambda _: signalled.add(0), hosts=4)
    assert meshes(of) == ["fsdp=4", "fsdp=3", "fsdp=2"] and not of(events.End)
    assert [(lost.host, lost.cause.value) for lost in of(events.HostLost)] == [
        (1, "notice"),
        (0, "notice"),
    ]
    assert warnings(of).count("DataLoader worker is killed") == 2


def test_error_of_the_program_ends_the_job_although_a_host_had_notice(answers):
    broken = []

    def load(worker, request, usual):
        if broken and worker.rank == 0:
            broken[0].cluster.machines[2].give_notice()
            raise KeyError("no such shard")
        return usual

    answers(messages.Prefetch, load)
    of = story(broken.append, hosts=3)
    assert meshes(of) == ["fsdp=3", "fsdp=2"] and "no such shard" in of(events.End)[0].message
    assert of(events.CheckpointSaved)[-1].step == of(events.Step)[-1].step + 1


def test_job_without_snapshots_frees_none_that_new_workers_are_reading():
    async def crash_during_checkpoints(run):
        run.start()
        for _ in range(20):
            goal = run.judge.furthest + 2
            while not (run.disk.partial and run.judge.furthest >= goal) and not run.job.done():
                await asyncio.sleep(0.1)
            await asyncio.sleep(run.chance.uniform(0, 1))
            run.cluster.machines[1].workers[0].crash()

    options = CALM | {"snapshot_every": 0, "checkpoint_every": 2, "hosts": 3}
    run = play(0, crash_during_checkpoints, **options)
    said = [event.message for event in run.judge.events if hasattr(event, "message")]
    assert not run.judge.violations and said and all("signal 9" in one for one in said)


def test_disk_that_does_not_answer_at_the_start_ends_the_job_with_an_error():
    async def start_without_disk(run):
        run.disk.away_until = 100
        run.start()
        with pytest.raises(MeshiftError, match="The disk did not answer"):
            await run.job

    play(0, start_without_disk, hosts=2)
