"""Calls the functions of `--reward` as TRL does, and checks what they give. Imports no JAX.

Each call gets the completions of one prompt. So a fault can be put down to its prompt, and a
function that compares completions gives the same scores however many hosts share the work.
"""

import asyncio
import collections
import contextlib
import copy
import functools
import inspect
import math
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from meshift.data.prompts import Prompt
from meshift.errors import InputError
from meshift.notation import counted
from meshift.train.user_functions import imported

_GIVEN = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
_LARGEST, _SHOWN = 3e38, 200

Calling = Callable[[str], AbstractContextManager[Any]]


@dataclass(frozen=True)
class TrainerState:
    """What reward functions read of transformers' class of this name."""

    global_step: int
    max_steps: int
    epoch: float
    num_train_epochs: int
    is_world_process_zero: bool = True
    is_local_process_zero: bool = True


class Group(NamedTuple):
    """A prompt's completions. `texts` have no special tokens, and `ids` have the end token."""

    prompt: Prompt
    texts: list[str]
    ids: list[list[int]]


@dataclass
class Scores:
    """What the functions said of one group.

    Attributes:
        values: For each function, a number or None for each completion.
        metrics, extras: What they gave to `log_metric` and `log_extra`.
    """

    values: list[list[float | None]]
    metrics: list[tuple[str, float]] = field(default_factory=list)
    extras: dict[str, list[str]] = field(default_factory=dict)


class Reward:
    """A function with its weight. It travels as its text, so each host imports it for itself."""

    def __init__(self, text: str) -> None:
        module, _, rest = text.partition(":")
        self.name, has_weight, weight = rest.partition(":")
        self.weight = math.nan
        with contextlib.suppress(ValueError):
            self.weight = float(weight) if has_weight else 1.0
        if not (module and self.name and abs(self.weight) < _LARGEST):
            raise InputError(
                f"Cannot read --reward {text}. Write MODULE:FUNCTION, or MODULE:FUNCTION:WEIGHT"
                " with a number, as in marks:correct:0.5."
            )
        self._text, self.path = text, f"{module}:{self.name}"
        self.function = imported("--reward", self.path, "marks:correct")

    def __reduce__(self) -> tuple[Any, ...]:
        return Reward, (self._text,)

    @functools.cached_property
    def _parameters(self) -> list[inspect.Parameter] | None:
        with contextlib.suppress(ValueError, TypeError):
            return [*inspect.signature(self.function).parameters.values()]
        return None

    def check(self, columns: Collection[str]) -> None:
        needed = (
            one.name
            for one in self._parameters or ()
            if one.default is one.empty and one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)
        )
        if lacking := [name for name in needed if name not in (*_GIVEN, *columns)]:
            raise InputError(
                f"--reward {self.path} takes {', '.join(map(repr, lacking))}, which the data has no"
                f" column for. It can take {', '.join([*_GIVEN, *columns])}."
            )

    def __call__(self, keywords: dict[str, Any]) -> Any:
        """A function without `**kwargs` gets only what it names."""
        taken = self._parameters
        if taken is not None and all(one.kind is not one.VAR_KEYWORD for one in taken):
            keywords = {one.name: keywords[one.name] for one in taken if one.name in keywords}
        return self.function(**keywords)


class Rewards:
    """All of a job's functions. `columns` are those that any record of its data has."""

    def __init__(self, texts: Sequence[str], columns: Collection[str]) -> None:
        self._each, self._columns = [Reward(text) for text in texts], tuple(columns)
        for path, count in collections.Counter(one.path for one in self._each).items():
            if count > 1:
                raise InputError(f"--reward {path} is given twice. Give it once, with a weight.")
        for one in self._each:
            one.check(columns)
        names = [one.name for one in self._each]
        self.names = [one.path if names.count(one.name) > 1 else one.name for one in self._each]
        self.weights = [one.weight for one in self._each]

    def score(self, groups: Sequence[Group], state: TrainerState, calling: Calling) -> list[Scores]:
        """Plain functions run in this thread, where they may set alarms; async ones all at once."""
        found, waiting = [Scores([[] for _ in self._each]) for _ in groups], []
        for group, scores in zip(groups, found, strict=True):
            for at, reward in enumerate(self._each):
                with _blamed(reward, group, calling):
                    result = reward(self._keywords(group, state, scores))
                    if inspect.isawaitable(result):
                        waiting.append((reward, group, scores, at, result))
                    else:
                        scores.values[at] = _checked(result, group)
        tasks = [_event_loop().create_task(_caught(result)) for *_, result in waiting]
        for (reward, group, scores, at, _), task in zip(waiting, tasks, strict=True):
            with _blamed(reward, group, calling):
                if isinstance(result := _event_loop().run_until_complete(task), BaseException):
                    raise result
                scores.values[at] = _checked(result, group)
        return found

    def _keywords(self, group: Group, state: TrainerState, scores: Scores) -> dict[str, Any]:
        """Copies, as a function may change what it gets."""
        prompt, texts, ids = group

        def repeated(value: Any) -> list[Any]:
            return [copy.deepcopy(value) for _ in texts]

        def log_extra(column: str, values: Sequence[Any]) -> None:
            scores.extras[str(column)] = [str(value)[:_SHOWN] for value in values]

        is_chat = isinstance(prompt.given, list)
        return {name: repeated(prompt.columns.get(name)) for name in self._columns} | {
            "prompts": repeated(prompt.given),
            "completions": [[{"role": "assistant", "content": x}] if is_chat else x for x in texts],
            "completion_ids": [[*one] for one in ids],
            "trainer_state": state,
            "log_extra": log_extra,
            "log_metric": lambda name, value: scores.metrics.append((str(name), float(value))),
        }


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the whole job, since a client of a service stays bound to its first."""
    return asyncio.new_event_loop()


async def _caught(result: Any) -> Any:
    """A `sys.exit` would otherwise end the wait for another task, and be blamed on that."""
    try:
        return await result
    except (Exception, SystemExit) as error:
        return error


class _BadResult(Exception):
    pass


@contextlib.contextmanager
def _blamed(reward: Reward, group: Group, calling: Calling) -> Iterator[None]:
    prompt = group.prompt
    who = f"--reward {reward.path}, for the prompt {shortened(prompt.text)!r} ({prompt.place}),"
    try:
        with calling(who):
            yield
    except _BadResult as error:
        mend = "It must give a list with a finite number or None for each completion."
        raise InputError(f"{who} gave {error}. {mend}") from None
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        file = getattr(
            getattr(inspect.unwrap(reward.function), "__code__", None), "co_filename", ""
        )
        last = next((one for one in reversed(frames) if one.filename == file), frames[-1])
        cause = f"{type(error).__name__}: {error} (in {last.name}, {last.filename}:{last.lineno})"
        raise InputError(f"{who} raised {cause}.") from error


def _checked(result: Any, group: Group) -> list[float | None]:
    result = result.tolist() if hasattr(result, "tolist") else result
    if isinstance(result, str | bytes | Mapping | set) or not hasattr(result, "__iter__"):
        raise _BadResult(f"{shortened(repr(result))}, which is no list")
    if len(values := list(result)) != len(group.texts):
        raise _BadResult(f"{counted(len(values), 'score')} for {len(group.texts)} completions")
    return [_number(value, text) for value, text in zip(values, group.texts, strict=True)]


def _number(value: Any, completion: str) -> float | None:
    if value is None:
        return None
    with contextlib.suppress(TypeError, ValueError, OverflowError, RuntimeError):
        if not isinstance(value, str | bytes) and abs(number := float(value)) < _LARGEST:
            return number
    shown = "NaN" if isinstance(value, float) and math.isnan(value) else shortened(repr(value))
    raise _BadResult(f"{shown} for the completion {shortened(completion)!r}")


def shortened(text: str, most: int = _SHOWN) -> str:
    return text if len(text) <= most else f"{text[: most // 2]} ... {text[-most // 2 :]}"
