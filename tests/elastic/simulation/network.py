"""Lines on which messages are late or lost."""

import asyncio
import contextvars
import math

from meshift.elastic.protocol import messages

JITTER_S = 0.019
"""A message takes a millisecond, and up to so much more."""


class Cable:
    """A host's way to the controller. Nothing gets through it before `down_until`.

    Attributes:
        loses: How many of the next calls and answers vanish.
        lost_at: When the last one did.
        resets: Whether the next line to close loses what is on its way, as after a TCP reset.
    """

    def __init__(self, chance):
        self.chance, self.down_until, self.loses, self.resets = chance, 0.0, 0, False
        self.lost_at = -math.inf


class End:
    """One end of a Link. What comes before anyone listens is kept, as a socket keeps it."""

    encoded = set()  # noqa: RUF012
    """The kinds of message that this run has put through the real encoding, which is slow."""

    def __init__(self, cable, down_until):
        self._cable, self._down_until, self._loop = cable, down_until, asyncio.get_running_loop()
        self._coming, self._context, self.is_closed = [], None, False

    def listen(self, deliver, closed):
        self._deliver, self._closed, self._context = deliver, closed, contextvars.copy_context()
        if self._coming:
            self._loop.call_soon(self._arrive)

    def send(self, envelope):
        if (kind := type(envelope.body)) not in self.encoded:
            self.encoded.add(kind)
            assert messages.decode(messages.encode(envelope)) == envelope, f"{kind} cannot travel."
        if self._cable.loses and envelope.call is not None:
            self._cable.loses, self._cable.lost_at = self._cable.loses - 1, self._loop.now
        elif not self.is_closed:
            self.other._come(envelope)

    def close(self):
        if not self.is_closed:
            self.is_closed = True
            if self._cable.resets and self.other._coming:
                self.other._coming[:], self._cable.resets = [None], False
            else:
                self.other._come(None)

    def _come(self, envelope):
        if self.is_closed:
            return
        self._coming.append(envelope)
        if len(self._coming) == 1 and self._context is not None:
            when = self._loop.now + 0.001 + JITTER_S * self._cable.chance.random()
            self._loop.call_at(when, self._arrive, context=self._context)

    def _arrive(self):
        if self._loop.now + 1e-6 < (until := self._down_until()):
            self._loop.call_at(until, self._arrive)
            return
        coming, self._coming = self._coming, []
        for envelope in coming:
            if not self.is_closed:
                self._deliver(envelope) if envelope else self._closed()


def line(cable, down_until=None):
    one, other = (End(cable, down_until or (lambda: cable.down_until)) for _ in range(2))
    one.other, other.other = other, one
    return one, other
