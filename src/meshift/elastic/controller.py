"""Takes a job through its generations. Shrinking, growing and resuming are one path."""

import asyncio
import pickle
from collections.abc import Callable
from typing import Any

from meshift.elastic import causes, decide, forming
from meshift.elastic.course import Course
from meshift.elastic.folder import Folder
from meshift.elastic.job import Options, Result, Stopped, TrainingError
from meshift.elastic.link import Message
from meshift.elastic.pause import Pause
from meshift.elastic.roster import Broken, Failed, Host, Roster
from meshift.elastic.saving import Checkpoints, Snapshots
from meshift.elastic.stint import Stint
from meshift.elastic.world import World
from meshift.errors import MeshiftError


class Controller:
    """What outlives a generation, and the way from one to the next.

    Attributes:
        reached: The step after the last one that was logged.
        members: The hosts that training last ran on.
        stopping: What asked the job to stop, such as the name of a signal.
        requests: Meshes that `meshift remesh` asked for, and where its answers go.
    """

    def __init__(
        self, options: Options, folder: Folder, roster: Roster, log: Callable[..., object]
    ) -> None:
        self.options, self.folder, self.roster, self.log = options, folder, roster, log
        self.snapshots = Snapshots(options, log, kept=roster.elastic)
        self.checkpoints = Checkpoints(options, folder, log)
        self.reached = self.checkpoints.last or 0
        until = decide.overruled_until(options.mesh, folder.past, self.reached)
        self.course = Course(options, self.reached, log, overruled_until=until)
        self.losses: dict[int, float] = {}
        self.members: tuple[int, ...] = ()
        self.stopping = ""
        self.requests: list[tuple[str, asyncio.Future[Message]]] = []
        self.pause: Pause | None = None
        self.world = World(-1)
        self._training = False
        self._losses_seen = 0
        self._crashes: list[int] = []

    async def run(self) -> Result:
        if per_host := self.options.devices_per_host:
            decide.check_sizes(self.course.named(), per_host * self.options.hosts)
        watch = asyncio.create_task(self.roster.watch())
        watch.add_done_callback(self._watch_ended)
        try:
            while True:
                world = self.world = World(self.world.generation + 1)
                try:
                    if (value := await world.live(self._generation(world))) is not None:
                        return Result(self.losses, world.mesh, pickle.loads(value))
                    await self._retire(world)
                except Broken as broken:
                    await self._recover(world, broken)
        finally:
            watch.cancel()

    def _watch_ended(self, watch: "asyncio.Task[None]") -> None:
        if not watch.cancelled() and (error := watch.exception()):
            self.world.fail(error)

    def stop(self, signal: str) -> None:
        """Ends the job at the next step boundary, after a checkpoint."""
        self.stopping = signal
        self.roster.changed.set()
        if not self._training and not self._unsaved():
            self.world.fail(self.stopped())

    def stopped(self) -> Stopped:
        cause = f"Stopped by {self.stopping} before step {self.reached}."
        return Stopped(f"{cause} {self.checkpoints.way_on()}")

    def _way_on(self) -> str:
        """A new job that fails before it has a state leaves no run to resume."""
        return self.checkpoints.way_on() if self.members or not self.folder.is_new else ""

    def hear(self, message: Message) -> None:
        step = message["step"]
        self.reached, self.losses[step] = step + 1, message["loss"]
        fields = {name: message[name] for name in ("seconds", "metrics")}
        self.log("step", step=step, loss=message["loss"], mesh=self.world.mesh, **fields)
        self.roster.changed.set()

    def _source(self) -> decide.Source:
        return decide.source(self.snapshots.last, self.roster.addresses(), self.checkpoints.last)

    def _unsaved(self) -> bool:
        source = self._source()
        return source.kind == "snapshot" and self.checkpoints.lacks(source.step)

    async def _generation(self, world: World) -> bytes | None:
        """Returns what `finish` gave, pickled, or None if other hosts are to go on."""
        self._training = False
        self.checkpoints.restart()
        await forming.enlist(world, self.roster, await self._gather(), self.hear)
        trains = len(world.hosts) >= self.options.min_hosts and not self.stopping
        await self._form(world, trains=trains)
        if not trains:
            await self.checkpoints.save(world)
            await self.checkpoints.settle()
            return None
        self._training, self._losses_seen = True, self.roster.losses
        return await Stint(self, world).train()

    async def _gather(self) -> list[Host]:
        """Waits for enough hosts to train, or for any at all if there is state to save."""
        roster, options, told = self.roster, self.options, None
        while True:
            roster.changed.clear()
            hosts = roster.usable()
            if self.snapshots.last and self.snapshots.last.whole_among([h.number for h in hosts]):
                self._dismiss()
            least = options.min_hosts
            if not self.members and not roster.losses:
                least = options.hosts
            arriving = not self.members and len(roster.hosts) > len(roster.present())
            if hosts and (self.stopping or len(hosts) < least) and self._unsaved():
                return hosts
            if self.stopping:
                raise self.stopped()
            if len(hosts) >= least and not arriving:
                return hosts
            if self._dismiss():
                continue
            if roster.losses and not roster.hosts and not roster.cluster.finds_hosts:
                raise TrainingError(f"Every host is gone. {self._way_on()}".strip())
            if (
                not arriving
                and told != len(hosts)
                and (roster.losses or roster.cluster.finds_hosts)
            ):
                told = len(hosts)
                self.log("waiting", step=self._source().step, hosts=told, min_hosts=least)
                if self.pause:
                    self.pause.reason = "host_joined"
            await roster.changed.wait()

    def _dismiss(self) -> bool:
        leaving = [h for h in self.roster.present() if h.leaving and h not in self.world.hosts]
        for host in leaving:
            self.roster.drop(host, "notice")
        return bool(leaving)

    async def _form(self, world: World, *, trains: bool) -> None:
        course, pause = self.course, self.pause or Pause("", "", 0)
        source = self._source()
        world.step, grow = source.step, not set(world.numbers) <= set(self.members)
        snapshot = self.snapshots.last = self.snapshots.last if source.kind == "snapshot" else None
        unplaced = await forming.arrange(world, course, snapshot, grow=grow) if snapshot else {}
        await forming.connect(world, self.roster)
        if not course.current:
            sharded = await course.first(world)
        elif set(world.numbers) == set(self.members):
            sharded = await course.nearest(world, course.current)
        else:
            devices = sum(world.devices)
            sharded = await course.after_change(world.workers[0], devices, world.step, grow=grow)
        world.mesh = sharded.mesh
        pause.spent("world_s")

        ready = course.meshes.ready(world, world.mesh) if trains else None
        cost = {"bytes_moved": forming.bytes_on_devices(sharded), "bytes_between_hosts": 0}
        if snapshot:
            crossed = await forming.from_snapshot(world, self.roster, snapshot)
            cost["bytes_between_hosts"] = crossed
            cost["bytes_in_rank_order"] = unplaced.get(world.mesh, crossed)
        else:
            await forming.from_disk(world, self.folder, source.kind)
        if ready and self.snapshots.wanted(world):
            # At once: what is left of the last snapshot would not outlive another loss.
            await self.snapshots.take(world, sharded)
        self._dismiss()
        pause.spent("move_s")
        if ready is None:
            return
        await ready
        pause.spent("compile_s")

        hosts, self.reached = world.numbers, world.step
        fields = {"devices": sum(world.devices), "platform": world.platform, "source": source.kind}
        self.log(
            "world",
            generation=world.generation,
            step=world.step,
            hosts=hosts,
            mesh=world.mesh,
            **fields,
        )
        if self.pause:
            self.log(
                "remesh", **pause.event(world.step, world.mesh, len(hosts), source.kind), **cost
            )
        course.wanted = course.wanted or world.mesh
        course.current, self.members, self.pause = world.mesh, hosts, None
        course.meshes.remark(world.mesh)

    async def _retire(self, world: World) -> dict[int, dict[str, Any] | None]:
        """Ends a world's workers. Every host either answers or is found to be lost."""
        fates = await asyncio.gather(
            *(self.roster.retire(w.host, w.number, live=True) for w in world.workers)
        )
        return dict(zip(world.numbers, fates, strict=True))

    async def _recover(self, world: World, broken: Broken) -> None:
        """Returns if new workers may mend what broke the world, and otherwise raises the cause."""
        self._training = False
        if self.members:
            began = broken.time - self.roster.silence
            self.pause = self.pause or Pause("", self.course.current, self.reached, began)
            self.pause.reason = "host_lost"
            self.pause.spent("detect_s")
        fates = await self._retire(world) if self.roster.elastic else {}
        self.roster.silence = 0.0
        seen, self._losses_seen = self._losses_seen, self.roster.losses
        if self.roster.losses > seen:
            return
        fate = fates.get(broken.peer.host) if broken.peer and broken.closed else None
        if error := self._fatal(broken, fate):
            raise error from None
        self.log("warning", message=f"{causes.crash_text(broken, fate)} Workers are replaced.")

    def _fatal(self, broken: Broken, fate: dict[str, Any] | None) -> MeshiftError | None:
        """The error to stop with, when a generation broke and every host is still there."""
        saved = self.checkpoints.text() if self.members else ""
        if isinstance(broken, Failed) and broken.peer and not broken.report["peer"]:
            return causes.raised(broken.report, f"Host {broken.peer.host} failed: ", saved)
        cause = causes.crash_text(broken, fate)
        if fate and fate["oom"]:
            return TrainingError(f"Out of memory: {cause} {saved}")
        if not self.roster.elastic:
            return TrainingError(f"{cause} {self._way_on()}".strip())
        furthest = max(self.losses, default=-1)
        self._crashes = [*(at for at in self._crashes if at == furthest), furthest]
        if len(self._crashes) < decide.MOST_CRASHES:
            return None
        tail = f"\nIts last output:\n{fate['tail']}" if fate and fate["tail"] else ""
        return TrainingError(f"{cause} That is {len(self._crashes)} times in a row. {saved}{tail}")
