"""Timed events between a program's calls, read on one clock."""

from collections.abc import Mapping

from mirrored.backends.cuda.driver import Context, Event, Stream
from mirrored.backends.cuda.planning import Finished, RecordEvent, StreamCall, WaitEvent
from mirrored.backends.spans import Span
from mirrored.compiler.program import StreamId


class Stopwatch:
    """Times one pass over a program's calls. If that is `captured`, each replay of the graph sets the events anew.

    Only events of one context can be compared, and each card or slice has its own. So the origin first sends each a
    signal and waits for the answer, and takes it to have arrived halfway. That is off by under half the round trip.
    """

    def __init__(self, origin: Stream, streams: Mapping[StreamId, Stream], captured: bool) -> None:
        self._streams, self._captured = streams, captured
        self._signals: list[Event] = []  # kept until the capture is over
        self._trips: dict[Context, tuple[Event, Event, Event]] = {}
        for stream in streams.values():
            if stream.context is not origin.context and stream.context not in self._trips:
                self._trips[stream.context] = self._round_trip(origin, stream)
        self._start = self._stamp(origin)
        self._latest: dict[StreamId, Event] = {}  # of the streams that have not waited since
        self._spans: list[tuple[tuple[int, ...], Event, Event]] = []

    def note(self, stream_id: StreamId, call: StreamCall) -> None:
        """Record the events for a call, just before it is issued."""
        if isinstance(call, WaitEvent):
            self._latest.pop(stream_id, None)
        elif stream_id not in self._latest and not isinstance(call, RecordEvent):
            self._latest[stream_id] = self._stamp(self._streams[stream_id])
        if isinstance(call, Finished):
            start, self._latest[stream_id] = self._latest[stream_id], self._stamp(self._streams[stream_id])
            self._spans.append((call.positions, start, self._latest[stream_id]))

    def read(self) -> list[Span]:
        """The spans of the instructions, once the program has finished."""
        zeros = {self._start.context: (self._start, 0.0)}
        for context, (sent, arrived, answered) in self._trips.items():
            zeros[context] = arrived, -answered.seconds_since(sent) / 2 - self._start.seconds_since(answered)

        def seconds(event: Event) -> float:
            zero, offset = zeros[event.context]
            return offset + event.seconds_since(zero)

        return [Span(positions, seconds(start), seconds(end)) for positions, start, end in self._spans]

    def _round_trip(self, origin: Stream, other: Stream) -> tuple[Event, Event, Event]:
        sent = self._stamp(origin)
        self._signal(origin, other)
        arrived = self._stamp(other)
        self._signal(other, origin)
        return sent, arrived, self._stamp(origin)

    def _signal(self, sender: Stream, receiver: Stream) -> None:
        self._signals.append(sender.record())
        receiver.wait(self._signals[-1])

    def _stamp(self, stream: Stream) -> Event:
        return stream.record(timed=True, as_node=self._captured)
