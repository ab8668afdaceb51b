import asyncio
from types import SimpleNamespace

from meshift.elastic import forming
from meshift.elastic.course import Course
from meshift.elastic.job import Options
from meshift.elastic.roster import Failed, Host
from meshift.elastic.snapshot import Leaf, Sharded, Snapshot
from meshift.elastic.world import World
from meshift.notation import parse_mesh

LEAVES = (Leaf((120,), 1, (("fsdp",),)),)


def worker(refused=()):
    """Stands in for a worker whose state is 120 bytes in rows."""

    async def call(kind, mesh, step):
        if parse_mesh(mesh)["fsdp"] in refused:
            raise Failed({"message": "no", "type": "LayoutError"}, None)
        return {"sharded": vars(Sharded(mesh, LEAVES)), "notes": []}

    return SimpleNamespace(call=call, closed=False)


def course(mesh, log=print, **options):
    made = Course(Options(9, mesh=mesh, **options), 0, log)
    made.current = mesh
    return made


def test_survivors_take_the_ranks_whose_shards_they_hold():
    async def arranged():
        world = World(1)
        for number in range(3):
            world.enlist(Host(number), worker(), print)
        snapshot = Snapshot(4, 0, Sharded("fsdp=4", LEAVES), (0, 1, 2, 3), 1, 2)
        return await forming.arrange(world, course("fsdp=4"), snapshot, grow=False), world.numbers

    # Host 0 has the copy of the last quarter. In rank order, half of the bytes would travel.
    assert asyncio.run(arranged()) == ({"fsdp=3": 60}, (1, 2, 0))


def test_mesh_after_a_loss_is_the_largest_that_the_job_accepts():
    found = course("fsdp=6").after_change(worker(refused={5}), 5, 0, grow=False)
    assert asyncio.run(found).mesh == "fsdp=4"


def test_own_choice_of_mesh_wins_unless_it_cannot_be_used():
    warnings = []
    chosen = course(
        "fsdp=6",
        lambda event, message: warnings.append(message),
        choose_mesh={5: "fsdp=2", 4: "fsdp=8"}.get,
    )
    meshes = [asyncio.run(chosen.after_change(worker(), n, 0, grow=False)).mesh for n in (5, 4, 3)]
    assert meshes == ["fsdp=2", "fsdp=4", "fsdp=3"]
    assert len(warnings) == 1 and "choose_mesh(4)" in warnings[0]
