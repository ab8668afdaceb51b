"""What the controller does about GPUs and TPUs, with simulated hosts."""

import asyncio
from types import SimpleNamespace

import pytest

from meshift.elastic.protocol import messages
from meshift.elastic.protocol.failure import Cause, Failed, Failure
from meshift.runs import events
from tests.elastic import tiny
from tests.elastic.controller.test_situations import kill, story, warnings
from tests.elastic.simulation.machines import Worker
from tests.elastic.simulation.rendezvous import Rendezvous

CONTAINED = (
    "INTERNAL: Failed to synchronize: CUDA_ERROR_CONTAINED: Invalid access of peer GPU memory over"
    " nvlink or a hardware error"
)


@pytest.fixture
def strike(monkeypatch):
    """Gives an act after which the next workers of each host fail with these errors, in turn."""
    usual, coming = Worker._Advance, {}

    async def advance(worker, request):
        if errors := coming.get(worker.machine.number):
            await asyncio.sleep(0.1)
            raise RuntimeError(errors.pop(0))
        return await usual(worker, request)

    monkeypatch.setattr(Worker, "_Advance", advance)
    return lambda errors: lambda run: coming.update({h: [*each] for h, each in errors.items()})


ONCE, ALWAYS = [CONTAINED], [CONTAINED] * 9


@pytest.mark.parametrize(
    ("faults", "dropped", "replacements"),
    [
        ([{1: ONCE, 2: ONCE, 3: ONCE}] * 2, [], 2),
        ([dict.fromkeys(range(4), ONCE)], [], 1),
        ([{0: ONCE, 1: ONCE, 2: ALWAYS}], [2], 1),
        ([{0: ALWAYS, 1: ONCE, 2: ALWAYS}], [0, 2], 1),
        ([{0: ONCE, 2: ONCE}, {2: ONCE, 3: ONCE}], [2], 1),
        ([{0: ONCE, 1: ONCE, 2: ONCE, 3: [tiny.ECC]}], [3], 0),
    ],
    ids=["passing", "everywhere", "lasting", "two lasting", "one in common", "the cause is known"],
)
def test_fault_that_a_peer_can_cause_costs_a_host_only_when_it_returns(
    strike, faults, dropped, replacements
):
    of = story(*map(strike, faults), hosts=4)
    assert sorted(event.host for event in of(events.HostLost)) == dropped
    assert warnings(of).count("Workers are replaced") == replacements
    assert not of(events.End) and of(events.Step)[-1].step > of(events.WorldFormed)[-1].step


def test_peers_of_a_host_that_died_are_not_blamed_for_reading_its_gpus(strike):
    def die(host):
        def act(run):
            usual = Worker._Advance

            async def advance(worker, request):
                if worker.machine.number == host:
                    worker.machine.die()
                return await usual(worker, request)

            Worker._Advance = advance
            strike({2: ONCE, 3: ONCE})(run)

        return act

    of = story(die(0), die(1), hosts=4)
    assert [event.host for event in of(events.HostLost)] == [0, 1]


def test_fault_that_returns_on_every_host_ends_the_job_with_its_state_saved(strike):
    of = story(strike(dict.fromkeys(range(3), ALWAYS)), hosts=3)
    assert "CUDA_ERROR_CONTAINED" in of(events.End)[0].message and not of(events.HostLost)
    assert of(events.CheckpointSaved)[-1].step > 0


@pytest.mark.parametrize("unfit", range(3))
def test_job_starts_without_the_host_whose_cuda_fails_even_if_that_leads(monkeypatch, unfit):
    usual = Worker._Connect

    async def connect(worker, request):
        if worker.machine is list(worker.cluster.machines.values())[unfit]:
            raise Failed(Failure(Cause.BACKEND, "JAX could not start its GPUs."))
        return await usual(worker, request)

    monkeypatch.setattr(Worker, "_Connect", connect)
    of = story(kind=Rendezvous, hosts=3, seconds=120)
    assert len(of(events.WorldFormed)[-1].hosts) == 2 and of(events.Step)


def run_on(monkeypatch, platform):
    async def describe(worker, request):
        return messages.Devices(1, platform, worker.rank, None)

    monkeypatch.setattr(Worker, "_Describe", describe)


def test_run_on_a_tpu_resumes_only_on_the_whole_slice(monkeypatch):
    def start_over(run):
        for machine in list(run.cluster.machines.values()):
            machine.die()
        run.add_machine()

    def add(run):
        run.add_machine()

    run_on(monkeypatch, "tpu")
    of = story(*[start_over, add, add] * 2, kind=Rendezvous, hosts=3, checkpoint_every=5)
    worlds = [(len(world.hosts), world.source) for world in of(events.WorldFormed)]
    assert worlds == [(3, "init"), (3, "checkpoint"), (3, "checkpoint")]


@pytest.fixture
def tuning(monkeypatch):
    """GPUs whose first compile is tuned. Lists the programs that each mesh is given."""
    given = SimpleNamespace(adopted=[], seconds=2, on_tuning=bool)

    async def compile_(worker, request):
        if request.idle and worker.mesh:
            given.on_tuning()
            await asyncio.sleep(given.seconds)
        return messages.CompiledStep({"step": b"tuned" if request.idle else b"untuned"})

    async def adopt(worker, request):
        if worker.rank == 0:
            given.adopted.append((request.mesh, request.compiled.code["step"].decode()))
        return messages.Adopted(True)

    run_on(monkeypatch, "gpu")
    monkeypatch.setattr(Worker, "_Compile", compile_)
    monkeypatch.setattr(Worker, "_Adopt", adopt)
    return given


def test_step_that_was_compiled_ahead_is_tuned_once_its_mesh_has_lasted(tuning):
    def crash(run):
        run.cluster.machines[3].workers[0].crash()

    story(kill(0), kill(1), crash, hosts=4, seconds=200, snapshot_every=10**6)
    assert tuning.adopted == [
        ("fsdp=4", "tuned"),
        ("fsdp=3", "untuned"),
        ("fsdp=3", "tuned"),
        ("fsdp=2", "untuned"),
        ("fsdp=2", "tuned"),
        ("fsdp=2", "tuned"),
    ]


def test_new_leader_that_has_compiled_nothing_is_in_no_hurry_to_tune(tuning, monkeypatch):
    usual = Worker._Compile

    async def slowly(worker, request):
        await asyncio.sleep(30 * (not request.idle))
        return await usual(worker, request)

    def lose_leader(run):
        run.leader.site.machine.die()

    def add(run):
        run.add_machine()

    monkeypatch.setattr(Worker, "_Compile", slowly)
    options = {"hosts": 4, "seconds": 250, "snapshot_every": 10**6, "kind": Rendezvous}
    of = story(lose_leader, add, lose_leader, bool, bool, **options)
    (tuned,) = (event for event in of(events.Compiled) if event.stall_s)
    assert len(of(events.Leader)) == 3 and tuned.stall_s >= tuning.seconds
    assert tuned.time - of(events.WorldFormed)[-1].time > 20 * 30


def test_host_that_leaves_does_not_wait_for_tuning(tuning):
    def leave_while_tuning(run):
        tuning.seconds = 1000
        tuning.on_tuning = lambda: run.command(messages.RemoveHost(1))
        kill(0)(run)

    of = story(leave_while_tuning, hosts=3, seconds=200)
    last = of(events.Remesh)[-1]
    assert (last.to, last.steps_lost) == ("fsdp=1", 0)


def test_fault_in_every_hosts_batch_is_the_programs_even_if_a_compile_meets_it_first(monkeypatch):
    """The first host compiles ahead with a batch that the others were not yet asked for."""
    usual, is_broken = Worker._Prefetch, False

    async def prefetch(worker, request):
        if is_broken:
            raise RuntimeError(tiny.ECC)
        return await usual(worker, request)

    def meet_it_in_a_compile(run):
        nonlocal is_broken
        world, is_broken = run.controller.world, True
        world.note(Failure(Cause.DEVICE, tiny.ECC, host=world.numbers[0]))

    monkeypatch.setattr(Worker, "_Prefetch", prefetch)
    of = story(meet_it_in_a_compile, hosts=3)
    assert not of(events.HostLost) and "ECC_UNCORRECTABLE" in of(events.End)[0].message
