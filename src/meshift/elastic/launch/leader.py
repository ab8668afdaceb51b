"""Where a controller works: its listening socket and the run's folder."""

import contextlib
import dataclasses
import socket
from collections.abc import Callable, Sequence
from typing import Self

from meshift.elastic.controller.controller import Controller
from meshift.elastic.controller.roster import Cluster
from meshift.elastic.controller.state import Context
from meshift.elastic.controller.term import Term
from meshift.elastic.controller.timer import Deadlines
from meshift.elastic.election.fixed_term import FixedTerm
from meshift.elastic.job import Options, Result
from meshift.elastic.launch.job_thread import JobThread, OnEvent
from meshift.elastic.protocol.callbacks import do_nothing
from meshift.elastic.protocol.clock import Clock
from meshift.elastic.protocol.link import SocketLink
from meshift.elastic.protocol.messages import Prepare
from meshift.runs.events import Event
from meshift.runs.run_folder import RunFolder
from meshift.runs.secret import leader_secret
from meshift.storage import BRIEF_PATIENCE, unwritable
from meshift.transfer import wire


class Leader:
    """Listens at `address` from the start. Callers wait until there is a controller."""

    def __init__(self, thread: JobThread, options: Options, address: str, secret: bytes) -> None:
        self.thread, self._options, self.secret = thread, options, secret
        self._folder: RunFolder | None = None
        self._controller: Controller | None = None
        self._callers: list[socket.socket] = []
        self._is_closed = False
        self.server = wire.Server(address, secret, lambda one: thread.soon(self._admit, one.socket))
        self.address = self.server.address

    @property
    def log(self) -> RunFolder:
        assert self._folder, "take_folder comes first."
        return self._folder

    @classmethod
    def fixed(cls, options: Options, address: str, folder: RunFolder) -> Self:
        """The one leader of a job. If it cannot start, it gives the folder up."""
        with contextlib.ExitStack() as undo:
            undo.callback(folder.close, refused=True)
            secret = leader_secret(folder.storage.patient(BRIEF_PATIENCE))
            leader = cls(JobThread(options.notices), options, address, secret)
            undo.callback(leader.server.close)
            leader.take_folder(folder)
            undo.pop_all()
        return leader

    def take_folder(self, folder: RunFolder) -> None:
        """Lets commands such as `meshift status` find the controller."""
        self._folder = folder
        try:
            folder.publish(self.address, self.secret)
        except OSError as error:
            raise unwritable(folder.storage, error.strerror) from error

    def _admit(self, caller: socket.socket) -> None:
        if self._is_closed:
            caller.close()
        elif self._controller:
            self._controller.accept(SocketLink(caller))
        else:
            self._callers.append(caller)

    def _note(self, event: Event) -> None:
        self.thread.tell(self.log.log(event))

    def controller(
        self,
        cluster: Cluster,
        job: Prepare,
        number: int,
        term: Callable[[Controller], Term],
        warnings: Sequence[str] = (),
    ) -> Controller:
        folder = self.log
        # A bucket may be away for a while, and no step is to wait for it.
        deadlines = Deadlines(last_write=0) if folder.storage.may_be_away else Deadlines()
        warnings = (*self._options.warnings, *folder.warnings, *warnings)
        options = dataclasses.replace(self._options, warnings=warnings)
        context = Context(options, Clock(), self._note, deadlines, number)
        past = None if folder.is_new else folder.past
        self._controller = Controller(context, cluster, job, folder.checkpoints, past, term)
        self._controller.state.furthest = folder.reached
        while self._callers:
            self._admit(self._callers.pop())
        return self._controller

    def run(
        self,
        cluster: Cluster,
        job: Prepare,
        on_event: OnEvent,
        warnings: Sequence[str] = (),
        end_hosts: Callable[[], object] = do_nothing,
    ) -> Result:
        """The whole job, in one fixed term. Its hosts end before the folder is free."""
        if self.log.is_new and self.log.resumes:
            warnings = [
                *warnings,
                f"{self.log.storage} holds no run to resume, so one starts there.",
            ]

        def term(controller: Controller) -> Term:
            return FixedTerm(controller.roster, lambda: self.log.is_fenced)

        async def lead() -> Result:
            try:
                controller = self.controller(cluster, job, FixedTerm.number, term, warnings)
                self.thread.steer(controller)
                return await controller.run()
            finally:
                await Clock().in_thread(end_hosts)
                await self.close()

        return self.thread.run(lead(), on_event)

    async def close(self, *, goes_on: bool = False) -> None:
        """A job that never began leaves no run, unless it `goes_on` under another leader."""
        self._is_closed = True
        self.server.close()
        for caller in self._callers:
            caller.close()
        state = self._controller.state if self._controller else None
        if folder := self._folder:
            refused = not goes_on and not (state and (state.members or state.stopping))
            await Clock().in_thread(lambda: folder.close(refused=refused))
