"""The events of a run. The manual's list of them is made from these docstrings.

A field without a default is one without which the event says nothing. The others have one so that
an older, shortened or edited log still reads.
"""

from collections.abc import Iterable
from enum import StrEnum
from typing import Annotated, Any

import msgspec

VERSION = 1
"""Of the run folder and its log."""

Count = Annotated[int, msgspec.Meta(ge=0, lt=10**15)]
Seconds = Annotated[float, msgspec.Meta(ge=0, lt=1e15)]


class Departure(StrEnum):
    """Why a host is gone."""

    DIED = "died"
    """Its connection closed."""
    SILENT = "silent"
    """It sent no heartbeat within the host timeout."""
    NOTICE = "notice"
    """It left after a SIGTERM or `meshift leave`."""
    UNFIT = "unfit"
    """It cannot run the job."""
    DEVICE = "device"
    """Its accelerator had a fatal error."""


class Source(StrEnum):
    """Where the state came from."""

    INIT = "init"
    SNAPSHOT = "snapshot"
    CHECKPOINT = "checkpoint"
    LIVE = "live"


class Reason(StrEnum):
    """Why the mesh or the hosts changed."""

    PLANNED = "planned"
    """It was asked for, by `--remesh` or `meshift remesh`."""
    HOST_LOST = "host_lost"
    """A host left or died, or a worker crashed."""
    HOST_JOINED = "host_joined"


class Outcome(StrEnum):
    """How a job ended."""

    FINISHED = "finished"
    STOPPED = "stopped"
    FAILED = "failed"


class Event(msgspec.Struct, frozen=True, kw_only=True, tag_field="event"):
    """Something that happened at `time`, in Unix seconds, which the log stamps."""

    time: Seconds = 0.0


class Start(Event, frozen=True, kw_only=True, tag="start"):
    """The job starts or resumes at `step`. The hosts of an earlier `start` are gone."""

    version: int = VERSION
    """The version of the log's format."""
    step: Count = 0
    steps: Count = 0
    """The steps in all, or 0 for a script, which ends by itself."""
    hosts: Count = 0
    """The number of hosts that the job starts with."""
    mesh: str | msgspec.UnsetType | None = msgspec.UNSET
    """The mesh as the user gave it, or null. An older log may lack it."""
    resumed: bool = False
    """Whether the job continues an earlier one."""
    options: dict[str, Any] = msgspec.field(default_factory=dict)
    """The options that any job takes, such as `min_hosts`, where they have a value."""


class Leader(Event, frozen=True, kw_only=True, tag="leader"):
    """Under rendezvous, a host begins to lead.

    If the job was under way, no `start` follows and the hosts keep their numbers.
    """

    term: Count
    """The number of its term."""
    host: Count = 0
    address: str = ""
    """Where the other hosts reach it."""


class HostUp(Event, frozen=True, kw_only=True, tag="host_up"):
    """A host has arrived."""

    host: Count
    pgid: int = 0
    """Its process group, on its own machine."""
    address: str = ""
    """Where the other hosts reach it."""


class HostLost(Event, frozen=True, kw_only=True, tag="host_lost"):
    """A host is gone."""

    host: Count
    cause: Departure | None = None
    """Why it is gone."""


class WorldFormed(Event, frozen=True, kw_only=True, tag="world"):
    """New workers have connected, and hold the state."""

    generation: Count = 0
    """The number of this JAX world within the job."""
    step: Count = 0
    hosts: tuple[Count, ...] = ()
    """The hosts, in the order of their ranks."""
    mesh: str = ""
    devices: Count = 0
    """The number of devices."""
    platform: str = ""
    """JAX's name for the kind of device, such as `cpu`."""
    source: Source | None = None
    """Where the state came from."""


class Step(Event, frozen=True, kw_only=True, tag="step"):
    """A step is done. A step that runs again is logged again."""

    step: Count
    loss: float | None
    """The step's loss. It is left out of the log if a script gave none."""
    mesh: str = ""
    seconds: Seconds = 0.0
    """How long the step took."""
    metrics: dict[str, Any] = msgspec.field(default_factory=dict)
    """The step's other values, with nested names joined by `/`."""


class Logged(Event, frozen=True, kw_only=True, tag="log"):
    """A script called `job.log`, in or before this step."""

    step: Count
    values: dict[str, Any]
    """What the script logged."""


class CalledOnce(Event, frozen=True, kw_only=True, tag="once"):
    """A script's calls of functions under `job.once` have run, up to this one."""

    step: Count
    """The step whose checkpoint the call waited for."""
    number: Count = 0
    """How many such calls the script had made with this one."""


class Digest(msgspec.Struct, frozen=True, array_like=True):
    """Of one value that a step was given: its name, its shape, a kind and that kind's numbers."""

    name: str
    shape: list[int]
    kind: str
    numbers: list[float]


class StepInput(Event, frozen=True, kw_only=True, tag="input"):
    """What a script gave to the step after a checkpoint. A resumed run must give it the same."""

    step: Count
    program: int = 0
    """A checksum of the script and its arguments."""
    digests: list[Digest] = msgspec.field(default_factory=list)
    """A checksum of each value, or a few of its numbers where rounding may change it."""


class Remesh(Event, frozen=True, kw_only=True, tag="remesh"):
    """Step `step` is about to start on another mesh, or on other hosts.

    The event's `time` is the end of the pause.
    """

    step: Count
    from_: str = msgspec.field(default="", name="from")
    """The mesh before."""
    to: str = ""
    """The mesh from now on."""
    reason: Reason | None = None
    """Why it changed."""
    hosts: Count = 0
    """The number of hosts from now on."""
    source: Source | None = None
    """Where the state came from."""
    steps_lost: Count = 0
    """How many steps must run again."""
    pause_s: Seconds = 0.0
    """How long training stood still. The next four fields add up to it."""
    detect_s: Seconds = 0.0
    """From a silent host's last heartbeat until the job knew. Near 0 if its connection closed."""
    world_s: Seconds = 0.0
    """Making the new JAX world, and any wait for hosts."""
    move_s: Seconds = 0.0
    """Moving the state, with any snapshot that training waited for."""
    compile_s: Seconds = 0.0
    """Compiling or loading the step, where the move did not hide it."""
    bytes_moved: Count | None = None
    """Bytes that devices needed and did not hold. In a new world, that is all that they got."""
    bytes_between_hosts: Count | None = None
    """Bytes that crossed the network."""
    bytes_in_rank_order: Count | None = None
    """From a snapshot only: what would have crossed if the hosts had kept their order."""


class Eval(Event, frozen=True, kw_only=True, tag="eval"):
    """The state after `step` steps was evaluated."""

    step: Count
    metrics: dict[str, Any] = msgspec.field(default_factory=dict)
    """The results, by name."""
    seconds: Seconds = 0.0
    """How long the evaluation took."""
    data: str = ""
    """Names the data. Results are compared only with those of the same name."""


class SnapshotTaken(Event, frozen=True, kw_only=True, tag="snapshot"):
    """A snapshot is complete on every host."""

    step: Count
    stall_s: Seconds = 0.0
    """How long training stood still. It is 0 if keepers made it from another after a loss."""
    seconds: Seconds = 0.0
    """How long the snapshot took, with sending its pieces."""
    cpu_s: Seconds = 0.0
    """The most processor time that a host spent on copying between hosts."""
    bytes: Count = 0
    """The largest share of a host."""
    held_bytes: Count = 0
    """The most memory that a keeper holds."""
    is_staged: bool = False
    """Whether devices first copied it within their memory, so that training could go on."""
    is_first: bool = False
    """Whether the job had no other, as at its start."""
    can_lose: Count | None = None
    """How many of its hosts may now die at once, whichever they are."""
    can_lose_domain: bool = False
    """Whether all the hosts of any one failure domain may die instead."""


class Protected(Event, frozen=True, kw_only=True, tag="protected"):
    """After a change of hosts, the snapshot of `step` is safe from further losses again."""

    step: Count
    hosts: tuple[Count, ...] = ()
    """The hosts that hold it."""
    can_lose: Count | None = None
    """How many of its hosts may now die at once, whichever they are."""
    can_lose_domain: bool = False
    """Whether all the hosts of any one failure domain may die instead."""


class CheckpointSaved(Event, frozen=True, kw_only=True, tag="checkpoint"):
    """A checkpoint is complete."""

    step: Count
    path: str = ""
    """Its folder, relative to the run's."""
    stall_s: Seconds = 0.0
    """How long training stood still, apart from a snapshot that has its own event."""
    seconds: Seconds = 0.0
    """How long the checkpoint took."""


class Compiled(Event, frozen=True, kw_only=True, tag="compiled"):
    """The step is compiled for a mesh that is in use, or may come."""

    mesh: str
    seconds: Seconds = 0.0
    """How long the compile took."""
    stall_s: Seconds = 0.0
    """How long training stood still to tune a GPU's step. Other waits are in a `remesh` event."""


class Standby(Event, frozen=True, kw_only=True, tag="standby"):
    """Standby workers are ready, and the step is compiled for the loss of one host."""

    hosts: tuple[Count, ...] = ()
    """The hosts that have a standby worker."""
    mesh: str = ""
    """The mesh that the loss of one host would lead to."""


class Waiting(Event, frozen=True, kw_only=True, tag="waiting"):
    """Too few hosts are left: fewer than `min_hosts`, or too few to hold the state."""

    step: Count = 0
    hosts: Count = 0
    """The number of hosts that are left."""
    min_hosts: Count = 0
    """The number that the job waits for."""


class Warned(Event, frozen=True, kw_only=True, tag="warning"):
    """The job goes on, but not as you may expect: a checkpoint failed, say, or devices are idle."""

    message: str
    """What happened."""


class End(Event, frozen=True, kw_only=True, tag="end"):
    """The job has ended. A killed job has no `end`.

    A new job that fails before its first `world` leaves no record at all.
    """

    step: Count = 0
    status: Outcome
    """How it ended."""
    message: str = ""
    """Why, if it did not finish."""


def next_host_number(past: Iterable[Event]) -> int:
    """The first number that no host of a run has had."""
    return 1 + max((event.host for event in past if isinstance(event, HostUp)), default=-1)


def as_dict(event: Event) -> dict[str, Any]:
    """The event as its line of the log has it."""
    fields = msgspec.to_builtins(event, enc_hook=_plain)
    if isinstance(event, Remesh) and event.bytes_in_rank_order is None:
        del fields["bytes_in_rank_order"]
    if isinstance(event, Step) and event.loss is None:
        del fields["loss"]
    return {name: list(one) if isinstance(one, tuple) else one for name, one in fields.items()}


def _plain(value: Any) -> Any:
    """A NumPy number as Python's. No value is worth the failure of a job that logs it."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
