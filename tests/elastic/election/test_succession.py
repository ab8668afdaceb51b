"""Changes of leader in particular situations, with simulated hosts and a simulated store."""

import asyncio
import itertools

import msgspec
import pytest

from meshift.runs import events
from tests.elastic.controller.test_situations import story as any_story
from tests.elastic.controller.test_situations import warnings
from tests.elastic.simulation.attached import ScriptWorker
from tests.elastic.simulation.machines import NEVER, TIMEOUT
from tests.elastic.simulation.rendezvous import Rendezvous, Site
from tests.elastic.simulation.scripts import Loop, Script


def story(*acts, **options):
    return any_story(*acts, kind=Rendezvous, **options)


def leader(run):
    return run.leader.site.machine


def later(seconds):
    return asyncio.get_running_loop().time() + seconds


def test_store_that_is_away_changes_no_leader_and_holds_up_no_step():
    reached = []

    def away(run):
        run.disk.away_until = later(4 * TIMEOUT)
        reached.append(run.judge.furthest)

    of = story(away, away, hosts=3, checkpoint_every=4)
    assert len(of(events.Leader)) == len(of(events.WorldFormed)) == 1 and not warnings(of)
    assert reached[1] - reached[0] >= 0.8 * reached[0]


def test_only_the_leader_asks_anything_of_the_store():
    def requests_a_minute(hosts):
        counts = []
        story(*[lambda run: counts.append(run.requests)] * 2, hosts=hosts)
        return counts[1] - counts[0]

    assert 0 < requests_a_minute(12) <= requests_a_minute(2) + 3


def test_events_that_a_dead_leader_could_not_publish_reach_the_log():
    published = []

    def die_unheard(run):
        run.disk.away_until = later(20)
        asyncio.get_running_loop().call_later(19, leader(run).die)

    of = story(die_unheard, lambda run: published.extend(run.published), hosts=3)
    (recovery,) = of(events.Remesh)
    steps = {event.step for event in published if isinstance(event, events.Step)}
    assert recovery.source == "snapshot" and recovery.steps_lost <= 2
    assert steps == set(range(max(steps) + 1)) and max(steps) > recovery.step


def test_silent_leader_is_replaced_within_two_timeouts():
    def fall_silent(run):
        leader(run).cable.down_until = NEVER

    of = story(fall_silent, hosts=3)
    (recovery,) = of(events.Remesh)
    assert recovery.source == "snapshot" and TIMEOUT <= recovery.detect_s < 2 * TIMEOUT
    assert of(events.HostLost)[0].cause == "silent"


def test_leader_that_reaches_only_the_store_yields_to_those_who_hold_the_state():
    def cut_off(run):
        leader(run).apart_until = NEVER

    of = story(cut_off, hosts=4)
    (recovery,) = of(events.Remesh)
    assert (recovery.source, recovery.hosts) == ("snapshot", 3) and recovery.step > 0


def test_machine_that_the_job_cannot_reach_is_turned_away():
    def misaddress(run):
        hidden, keeper = run.add_machine(), run.add_machine().keeper
        keeper.hello = msgspec.structs.replace(keeper.hello, address=("", hidden.port))
        hidden.die()

    of = story(misaddress, hosts=2)
    assert "cannot reach this machine" in warnings(of) and len(of(events.WorldFormed)) == 1


def test_command_with_other_settings_does_not_lead_while_the_jobs_hosts_live():
    def intrude(run):
        leader(run).cable.down_until = NEVER
        for machine in run.cluster.machines.values():
            machine.cable.down_until = max(machine.cable.down_until, later(TIMEOUT / 2))
        keeper = run.add_machine().keeper
        keeper.hello = msgspec.structs.replace(keeper.hello, settings={"--lr": "1"})

    of = story(intrude, hosts=3)
    assert "--lr" in warnings(of) and of(events.Remesh)[0].source == "snapshot"


def test_run_whose_hosts_all_died_resumes_on_fewer_once_the_rest_stay_away():
    def start_over(run):
        for machine in list(run.cluster.machines.values()):
            machine.die()
        run.add_machine()

    of = story(start_over, hosts=3, checkpoint_every=5)
    last = of(events.WorldFormed)[-1]
    assert (last.source, len(last.hosts)) == ("checkpoint", 1) and of(events.Start)[-1].resumed


def test_checkpoints_come_when_due_although_the_leader_keeps_changing():
    def replace_the_leader(run):
        leader(run).die()
        run.add_machine()

    of = story(*[replace_the_leader] * 8, seconds=50, hosts=3)
    times = [of(events.Start)[0].time, *(saved.time for saved in of(events.CheckpointSaved))]
    assert len(of(events.Leader)) == 9 and len(times) == 5
    assert all(95 < after - before < 120 for before, after in itertools.pairwise(times))


def test_leader_that_thaws_before_its_successor_has_the_log_does_not_go_back_to_the_start():
    def refuse(record):
        raise OSError("Slow down")

    def freeze(run):
        run.traps["open"] = TIMEOUT / 2
        frozen, usual = leader(run), Site.trap

        def trap(site, place):
            if seconds := usual(site, place):
                frozen.process.thaw()
            return seconds

        frozen.process.freeze(NEVER)
        monkeypatch.setattr(Site, "trap", trap)
        # Or its next heartbeat might tell it in time.
        monkeypatch.setattr(run.leader.site.terms, "renew", refuse)

    with pytest.MonkeyPatch.context() as monkeypatch:
        of = story(freeze, hosts=4, checkpoint_every=0)
    assert len(of(events.Leader)) == 2
    assert [one.source for one in of(events.WorldFormed)][:2] == ["init", "snapshot"]
    assert "goes back" not in warnings(of)


def test_resumed_script_that_never_gets_to_its_loop_has_its_workers_replaced(monkeypatch):
    def start_over(run):
        usual, stuck = ScriptWorker._Prefetch, len(run.cluster.worlds)

        async def prefetch(worker, request):
            await asyncio.sleep(NEVER * (worker.world.number == stuck))
            return await usual(worker, request)

        monkeypatch.setattr(ScriptWorker, "_Prefetch", prefetch)
        for machine in list(run.cluster.machines.values()):
            machine.die()
        run._top_up()

    of = story(start_over, seconds=100, hosts=2, program=Script((Loop(999),)), checkpoint_every=5)
    assert "No step ended" in warnings(of) and of(events.WorldFormed)[-1].source == "checkpoint"
