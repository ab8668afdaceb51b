"""Which hosts the next world has, and when those that leave may go."""

from collections.abc import Callable, Collection

from meshift.elastic.controller.checkpointing import Checkpointing
from meshift.elastic.controller.roster import Host, HostPhase, Roster
from meshift.elastic.controller.securing import Securing
from meshift.elastic.controller.state import Context, JobPhase, JobState
from meshift.elastic.controller.term import Term
from meshift.elastic.job import TrainingError
from meshift.elastic.protocol.failure import Cause, Failed, Failure
from meshift.runs.events import Reason, Source, Waiting


def least_hosts(context: Context, roster: Roster, state: JobState) -> int:
    options = context.options
    # The chips of a TPU slice are wired together, and form no world without all its hosts.
    is_slice = state.platform == "tpu"
    takes_fewer = (roster.losses or state.takes_fewer) and not is_slice
    if not state.members and not takes_fewer:
        return options.hosts
    return max(options.min_hosts, state.too_few + 1, len(state.members) if is_slice else 0)


def dismiss_leavers(
    roster: Roster, checkpointing: Checkpointing, keep: Collection[Host] = ()
) -> None:
    """Lets leaving hosts go, if the newest state is whole without them."""
    if leaving := [host for host in roster.having(HostPhase.LEAVING) if host not in keep]:
        staying = roster.keepers().keys() - {host.number for host in leaving}
        if checkpointing.newest(staying).step >= checkpointing.newest().step:
            for host in leaving:
                roster.drop(host, host.departure)


async def gather(
    context: Context,
    roster: Roster,
    state: JobState,
    checkpointing: Checkpointing,
    securing: Securing,
    term: Term,
    choose: Callable[[], list[Host]],
) -> list[Host]:
    """Waits for enough hosts to train, for as long as it takes, and saves the state first."""
    state.phase, told = JobPhase.GATHERING, None
    await securing.before_world()
    if state.members and checkpointing.newest().source is not Source.SNAPSHOT:
        # A leader that was frozen finds its hosts gone. They may have the state, and a new leader.
        await term.look_for_successor()
    while True:
        for host in roster.having(HostPhase.LEAVING):
            host.costs_steps |= checkpointing.newest().step < state.reached
        dismiss_leavers(roster, checkpointing)
        context.changed.clear()
        if state.stopping or state.error:
            raise state.error or Failed(Failure(Cause.STOP, ""))
        hosts, least = choose(), least_hosts(context, roster, state)
        yields = term.should_yield(len(hosts) < least)
        arriving = not state.members and roster.having(HostPhase.STARTING)
        if len(hosts) >= least and not arriving and not yields:
            if checkpointing.is_timed and checkpointing.interval.is_urgent:
                checkpointing.secure()
            return hosts
        step = checkpointing.newest().step
        if len(hosts) < least and checkpointing.lacks(step) and step not in checkpointing.failed:
            await checkpointing.save_good()
            continue
        if yields:
            await term.step_down()
        if roster.losses and not roster.hosts and not roster.cluster.finds_hosts:
            raise TrainingError("Every host is gone.")
        if not arriving and told != len(hosts) and (roster.losses or roster.cluster.finds_hosts):
            state.phase, told = JobPhase.WAITING, len(hosts)
            context.log(Waiting(step=step, hosts=told, min_hosts=least))
            if state.pause:
                state.pause.reason = Reason.HOST_JOINED
        if not await context.changes_within(context.deadlines.save_again):
            checkpointing.failed.pop(step, None)
