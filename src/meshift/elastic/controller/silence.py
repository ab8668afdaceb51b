"""Gives up silent hosts early, where most are heard and cannot reach them either."""

import asyncio

from meshift.elastic.controller.roster import Host, Roster
from meshift.elastic.controller.state import Context
from meshift.elastic.protocol import messages
from meshift.elastic.protocol.futures import ignore_errors
from meshift.runs.events import Departure

_WITNESSES = 3
# Of the timeout, the silence after which the others are asked. They get the rest to call the host.
_SUSPECT_SHARE = 0.6


def _split(roster: Roster, limit: float) -> tuple[list[Host], list[Host]]:
    """The silent hosts, and those that can vouch for that: none, unless most are heard."""
    known = [host for host in roster.hosts.values() if host.keeper or host.is_inherited]
    heard = [host for host in known if host.keeper and host.silence <= limit]
    witnesses = sorted(heard, key=lambda host: host.silence) if 2 * len(heard) > len(known) else []
    return [host for host in known if host.silence > limit], witnesses[:_WITNESSES]


async def watch_silence(context: Context, roster: Roster) -> None:
    """A host that is only busy still answers a call, and so keeps the whole `host_timeout`."""
    timeout = context.options.vouched_timeout
    if not timeout or not roster.cluster.replaces_workers:
        return
    limit, called = _SUSPECT_SHARE * timeout, set[Host]()

    async def vouch(suspects: list[Host], witnesses: list[Host]) -> None:
        request = messages.FindSilent(tuple(host.address for host in suspects), timeout - limit)
        answers = ignore_errors(asyncio.gather(*(host.call(request) for host in witnesses)))
        if await context.timer.ends_within(timeout, answers) and not answers.exception():
            still_silent, witnesses = _split(roster, limit)
            for host in still_silent if witnesses else ():
                if all(host.address in answer.addresses for answer in answers.result()):
                    roster.drop(host, Departure.SILENT)
        called.difference_update(suspects)

    # The hosts of one burst fall under suspicion a heartbeat apart, and do not wait their turn.
    async with asyncio.TaskGroup() as calls:
        while True:
            await context.clock.sleep(context.deadlines.tick)
            silent, witnesses = _split(roster, limit)
            if witnesses and (suspects := [host for host in silent if host not in called]):
                called.update(suspects)
                calls.create_task(vouch(suspects, witnesses))
