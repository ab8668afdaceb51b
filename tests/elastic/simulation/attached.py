"""A worker that runs a script. It follows worker/attached.py, loop.py and line.py, name by name."""

import asyncio
import collections
import contextlib
import itertools
import math
import pickle

from meshift.checkpoint.chunks import TRACKED
from meshift.elastic.job import UNBOUNDED, TrainingError
from meshift.elastic.keeper.keeper import Call
from meshift.elastic.protocol import messages
from meshift.elastic.protocol.failure import Cause, Failed, Failure, failure_of
from meshift.elastic.protocol.futures import ignore_errors
from meshift.elastic.protocol.messages import BEGINS_STEP, COMMITS, LEAVES_LOOP, Stop, UserCode
from meshift.runs.events import Digest, StepInput
from meshift.transfer.layout import Layout
from tests.elastic.simulation.machines import IN_BACKGROUND, Worker
from tests.elastic.simulation.scripts import Bundle, Exit, Slip, draw, mix

SLIPPED = "train.py:99"
"""The line of a call that only the first host makes."""


class ScriptWorker(Worker):
    """`next` is the first step that it has not begun, and `step` the first not committed."""

    def __init__(self, machine):
        super().__init__(machine)
        self.script, self._requests = self.cluster.script, asyncio.Queue()
        self.step, self._asked, self._advance = 0, None, None
        self._has_state, self._has_rested, self._is_working = asyncio.Event(), False, False
        # What the script itself holds: a tracked value, and a generator that is not tracked.
        self._order, self._generator = (), itertools.count()
        self._recovered = self._recalled = self._bundle = self._packed = None
        self._left, self._after, self._is_returning = [], "", True
        self._wants_input = self._digests = self._is_unchecked = False
        self._expected = None
        self._rows, self._tally_step, self._tally, self._turns = {}, 0, None, itertools.count(1)
        self._own_code, self._numbers, self._flights = None, itertools.count(), collections.deque()
        self._main = ignore_errors(self.process.run(asyncio.create_task, self._run()))

    def calls(self):
        return [] if self._own_code is None else [Call(UserCode.SCRIPT, self._own_code)]

    def tally(self):
        if (self._rows or self._tally_step) and not self._tally:
            self._tally = messages.Tally(self._tally_step, tuple(self._rows.values()))
        return self._tally

    def _count(self, what, line, step=None):
        self._tally, self._tally_step = None, self._tally_step if step is None else step
        now = self._tally_step
        count, first = self._rows.get((what, line), (what, line, 0, now))[2:4]
        turn = next(self._turns)
        self._rows[what, line] = messages.Counted(what, line, count + 1, first, now, turn)

    # The line.

    def _hear(self, envelope):
        if isinstance(request := envelope.body, (messages.Halt, *IN_BACKGROUND)):
            return super()._hear(envelope)
        if isinstance(request, messages.Advance):
            self.limit = request.until
        self._requests.put_nowait(envelope)

    def _answer(self, asked, body):
        self._own_end.send(asked._replace(body=body))

    def _tell(self, message):
        if self.rank == 0:
            self._peer.send(message)

    async def _serve(self, asked):
        try:
            body = await getattr(self, f"_{type(asked.body).__name__}")(asked.body)
        except Exception as error:
            body = failure_of(error)
        self._answer(asked, body)

    async def _serve_until(self, kind):
        while not isinstance((asked := await self._requests.get()).body, kind):
            await self._serve(asked)
        return asked

    async def _refuse(self, failure):
        while True:
            if isinstance((asked := await self._requests.get()).body, messages.Describe):
                await self._serve(asked)
            else:
                self._answer(asked, failure)

    # The loop.

    async def _await_turn(self):
        self._asked = await self._serve_until(messages.Advance)
        self._advance, self.rests_at = self._asked.body, None

    def _lend(self, stop):
        self._has_rested, self.rests_at = True, None if stop is Stop.IN_COMMIT else self.step

    async def _rest(self, stop=Stop.BETWEEN_STEPS):
        await self._wait()
        self._lend(stop)
        self._answer(self._asked, messages.Reached(self.step, stop, self.tally()))
        self._asked = None
        await self._await_turn()

    async def _rest_after_loop(self, line):
        self._count(LEAVES_LOOP, line, self.step)
        await self._rest(Stop.AFTER_LOOP)
        while not self._advance.leaves_loop:
            await self._rest(Stop.AFTER_LOOP)
        if self.rank == 0:
            self.judge.leaves_loop(self)

    def _claim(self):
        if self.step < self.limit:
            self.next = self.step + 1
        return self.step < self.next

    # The devices, which work in order while Python goes on.

    def _dispatch(self, work):
        async def after(earlier):
            await asyncio.gather(*earlier)
            await work()

        self._flights.append(ignore_errors(asyncio.create_task(after([*self._flights][-1:]))))

    async def _wait(self, but=0):
        while len(self._flights) > but:
            await self._flights[0]
            self._flights.popleft()

    def _call(self, name, line, given=None):
        """A compiled function, which needs every host. With input, it is the step."""

        async def work():
            votes = await self._collective(name, (self.state, given))
            if given is not None:
                self.state = mix(*votes[0]) if len(set(votes)) == 1 else -1

        if (name, line) not in self._rows:
            self._tell(messages.NewCall())
        self._count(name, line)
        self._dispatch(work)

    # The script.

    async def _run(self):
        await self._serve(await self._serve_until(messages.RestoreTracked))
        try:
            await self._outside_the_loop(0.2)
            self._has_state.set()
            await self._await_turn()
            await self._outside_the_loop(0.2)
            for site, loop in enumerate(self.script.loops):
                await self._steps(site, loop)
                await self._after_the_loop(site, loop)
            self._tally, self._tally_step = None, UNBOUNDED
            while True:
                await self._rest(Stop.AFTER_SCRIPT)
        except Exception as error:
            await self._fail(failure_of(error))

    async def _fail(self, failure):
        self._own_code = None
        with contextlib.suppress(Exception):
            await self._wait()
            if self._has_rested and self._bundle:
                self._lend(Stop.BETWEEN_STEPS)
                failure = failure.but(step=self.step)
        if self._asked:
            self._answer(self._asked, failure)
        else:
            self._peer.send(messages.Raised(failure))
        await self._refuse(failure)

    async def _outside_the_loop(self, seconds):
        self._own_code = next(self._numbers)
        await self.cluster.pause(seconds)
        await self._wait()
        self._own_code = None

    def _slips(self, slip, step):
        return self.script.slip is slip and self.script.slips_at == step and self.rank == 0

    async def _after_the_loop(self, site, loop):
        if self._slips(Slip.CALL_AFTER_LOOP, loop.end):
            self._call("sample", SLIPPED)
        if loop.seconds > 1:
            self._call("evaluate", f"train.py:{site}9")
        await self._outside_the_loop(loop.seconds / (1 + 9 * self._is_returning))
        self._order = draw(self._order) if loop.shuffles else self._order

    def _comes_back(self, site, end):
        if not self._is_returning:
            return False
        was = self._recovered
        if is_over := site in was.left:
            is_back = was.after == "break" and site == was.left[-1]
        else:
            is_back = end > self.step or (end == self.step and was.after == "end")
        if is_back:
            self._order, self._is_returning = was.order, False
        return is_over

    async def _steps(self, site, loop):
        end, line = loop.end if loop.exit is Exit.RUNS_OUT else math.inf, f"train.py:{site}0"
        self._count(BEGINS_STEP, line, self.step)
        is_over = self._comes_back(site, end)
        if not self._has_rested:
            await self._rest()
            while self._advance.until <= self.step:
                await self._rest()
        start = self.step
        while not is_over and self.step < end:
            if not self._claim():
                await self._rest()
                continue
            self._begin_step(line)
            if loop.exit is Exit.BREAK_BEFORE_STEP and self.step == loop.end:
                return await self._break(site, line)
            await self._one_step(f"train.py:{site}1")
            if loop.exit is Exit.BREAK_AFTER_COMMIT and self.step == loop.end:
                return await self._break(site, line)
            self._after = ""
            await self._wait(but=2 * self.script.ahead)
        if self.step > start:
            self._after = "end"
            self._bundle = self._new_bundle()
            await self._rest_after_loop(line)

    def _begin_step(self, line):
        self._bundle = None
        self._count(BEGINS_STEP, line, self.step)
        self._digests, self._wants_input = self._digests or self._wants_input, False

    async def _break(self, site, line):
        self._left.append(site)
        self._after, self._wants_input, self._digests = "break", self._digests, False
        self._bundle = self._new_bundle()
        await self._rest_after_loop(line)

    async def _one_step(self, line):
        if self._is_unchecked and self.step:
            # The job can only warn. Its user is taken to be lucky, so that the run can go on.
            self._generator = itertools.count(self.step)
            if self.rank == 0:
                self.judge.steps_unchecked(self)
        step, drawn, self._is_unchecked = self.step, next(self._generator), False
        await asyncio.sleep(0.02 + self.script.warm_up * (not self._is_working))
        if not self._has_batch(step):
            raise KeyError("no such shard")
        self._order = draw(self._order)
        given = mix(self._order[-1], drawn if self.script.slip is Slip.UNTRACKED else step)
        record = StepInput(step=step, program=1, digests=[Digest("x", [], "sum", [float(given)])])
        if self._digests and not self._expected:
            self._tell(messages.InputGiven(record))
        if self._advance.stop is Stop.AT_INPUT:
            self._check_input(record)
            self._answer(self._asked, messages.Reached(step, Stop.AT_INPUT))
            await self._refuse(Failure(Cause.STOP, "The worker has given up its state."))
        if not self._is_working:
            self._is_working = True
            self._tell(messages.Working())
        if self._slips(Slip.CALL_IN_STEP, step):
            self._call("sample", SLIPPED)
        self._call("step", line, given)
        self._check_input(record)
        await self._commit(line)

    def _check_input(self, record):
        if self._digests and self._expected and self._expected.digests != record.digests:
            raise TrainingError(f"Step {record.step} got other input than it would have got.")
        if self._digests:
            self._digests, self._expected = False, None

    async def _commit(self, line):
        async def report(step=self.step):
            self._report(step, float(self.state))

        self._count(COMMITS, line)
        self._dispatch(report)
        self.step += 1
        if self._advance.stop is Stop.IN_COMMIT and self.step == self._advance.until:
            await self._rest(Stop.IN_COMMIT)

    # Requests.

    def _hold(self, mesh, step, state):
        moved = super()._hold(mesh, step, state)
        self.step, self.rests_at = step, None
        if not self._has_rested:
            self._tally, self._tally_step = None, step
        return moved

    async def _fetch(self, origin):
        if isinstance(origin, messages.FromCheckpoint):
            return (await self._read(origin)).get((TRACKED,))
        if isinstance(origin, messages.FromInit):
            return None
        holding = origin.holdings[-1]
        wanted = (len(holding.layouts) - 1, 0)
        targets = [*holding.layouts[:-1], Layout((1,), (0,), (self.machine.number,))]
        got = await self.machine.pull(holding, targets, {wanted}, origin.keepers, by_worker=True)
        return got.get(wanted)

    async def _recall(self, origin):
        is_kept = isinstance(origin, messages.FromSnapshot)
        name = origin.holdings[-1].snapshot.serial if is_kept else getattr(origin, "location", "")
        if name != self._recalled:
            self._bundle = await self._fetch(origin)
            self._recalled, self._recovered = name, (was := self._bundle or Bundle())
            self._left, self._after, self._order = [*was.left], was.after, was.order

    async def _RestoreTracked(self, request):
        with contextlib.suppress(Failed):
            await self._recall(request.origin)
        self._wants_input, expected = True, request.expected
        is_new = isinstance(request.origin, messages.FromInit)
        self._is_unchecked = is_new or not (expected and expected.program)
        self._expected = None if self._is_unchecked or self.rank else expected
        return messages.Done()

    async def _FromInit(self, request):
        await self._recall(request)
        return await super()._FromInit(request)

    async def _FromCheckpoint(self, request):
        await self._recall(request)
        return await super()._FromCheckpoint(request)

    async def _FromSnapshot(self, request):
        await self._recall(request)
        return await super()._FromSnapshot(request)

    async def _Survey(self, request):
        if not self.world:
            raise Failed(Failure(Cause.NO_MESH, "The script has not attached yet."))
        await self._has_state.wait()
        return await super()._Survey(request)

    async def _Compile(self, request):
        await self._has_state.wait()
        code = (await super()._Compile(request)).code if self._rows else {}
        return messages.CompiledStep(code, "", 0, bool(code) and self.script.closes_over_mesh)

    async def _Prefetch(self, request):
        return messages.Done()

    def _new_bundle(self):
        # A value that is not checked is longer on some hosts.
        size = 40 + 8 * len(self._order) + (self.machine.port + self.step) % 3
        return Bundle(self.step, tuple(self._left), self._after, self._order, size)

    async def _Pack(self, request):
        if self.rests_at != request.step:
            await asyncio.sleep(5)
        if self.rests_at != request.step:
            raise TrainingError(f"The state before step {request.step} is gone.")
        self._packed = self._bundle = self._bundle or self._new_bundle()
        self._wants_input = True
        return messages.Packed(self._packed.size, {"the tracked value": mix(*self._packed.order)})

    def _value(self, leaf):
        return self._packed if leaf.path == (TRACKED,) else super()._value(leaf)

    async def _Finish(self, request):
        return messages.Finished(pickle.dumps(None))
