"""Where the schedulers of several threads wait for a pass of one model, so that they go through it together.

The scheduler at the head of a queue leads: it runs the pass for all whose work fits in it.
"""

import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

Execute = Callable[[list[Any]], list[Any]]  # a result for each piece of work. After an error the work can run again
LEAST_PATIENCE = 0.005  # seconds, which is as long as one Python thread may keep another from running


@dataclass(eq=False)
class Member:
    """One scheduler's place in the queues."""

    wake: threading.Condition
    queue: "_Queue | None" = None  # the one that it used last
    work: list[Any] = field(default_factory=list)
    load: float = 0  # the share of a pass that its work takes
    results: list[Any] | None = None
    goes_alone: bool = False  # a pass with it has failed
    due: float = float("inf")  # when it had to be back for the pass that began without it
    is_slow: bool = False  # then nobody waits for it


@dataclass(eq=False)
class _Queue:
    """Holds the members whose work one pass can do."""

    key: Hashable
    waiting: deque[Member] = field(default_factory=deque)
    running: list[Member] = field(default_factory=list)  # the leader first
    returning: set[Member] = field(default_factory=set)  # from the last pass. They are choosing their tokens
    patience: float = 0

    def wake_head(self) -> None:
        if self.waiting and not self.running:
            self.waiting[0].wake.notify()

    def gather(self) -> None:
        """Waits a little for those of the last pass, or the first to be back would run alone."""
        head = self.waiting[0]
        while any(not member.is_slow for member in self.returning) and sum(one.load for one in self.waiting) < 1:
            if not head.wake.wait(self.patience):
                for member in self.returning:
                    member.due = 0
                break
        for member in self.returning:
            member.due = min(member.due, time.monotonic() + self.patience)
        self.returning.clear()

    def take(self) -> list[Member]:
        """Starts as many members as fit in a pass, in the order of their arrival."""
        group, load = self.running, 0.0
        while self.waiting and not (group and (group[0].goes_alone or load + self.waiting[0].load > 1)):
            load += self.waiting[0].load
            group.append(self.waiting[0])
            self.waiting.popleft()
        return list(group)

    def retry_alone(self) -> None:
        """Gives each member of a failed pass one of its own, so that only the one at fault gets the error."""
        group, self.running = self.running, []
        for member in reversed(group):
            if member.queue is self and member.results is None and member not in self.waiting:
                member.goes_alone = True
                self.waiting.appendleft(member)
        for member in group:
            member.wake.notify()


class PassQueues:
    """One model's queues, with one for each kind of work."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._queues: weakref.WeakValueDictionary[Hashable, _Queue] = weakref.WeakValueDictionary()

    def new_member(self) -> Member:
        return Member(threading.Condition(self._lock))

    def step_out(self, member: Member) -> None:
        """Tells the others not to wait for this member."""
        with self._lock:
            queue, member.queue = member.queue, None
            if queue is None:
                return
            queue.returning.discard(member)
            if member in queue.waiting:
                queue.waiting.remove(member)
            if queue.running[:1] == [member]:
                queue.retry_alone()
            queue.wake_head()

    def run(self, member: Member, key: Hashable, work: list[Any], load: float, execute: Execute) -> list[Any]:
        """The results of `work`. Any member's `execute` can do the work of all that have the same key."""
        with self._lock:
            queue = self._arrive(member, key, work, load)
        while group := self._await_turn(member, queue):
            self._lead(queue, group, execute)
        results, member.results, member.work = member.results, None, []
        assert results is not None
        return results

    def _arrive(self, member: Member, key: Hashable, work: list[Any], load: float) -> _Queue:
        if member.queue is None or member.queue.key != key:
            self.step_out(member)
            member.queue = self._queues.setdefault(key, _Queue(key))
        queue = member.queue
        member.work, member.load, member.goes_alone = work, load, False
        member.is_slow, member.due = time.monotonic() > member.due, float("inf")
        queue.returning.discard(member)
        queue.waiting.append(member)
        queue.wake_head()
        return queue

    def _await_turn(self, member: Member, queue: _Queue) -> list[Member]:
        """The members that this one is to lead, or none once it has its results."""
        with self._lock:
            while member.results is None:
                if queue.running or queue.waiting[0] is not member:
                    member.wake.wait()
                    continue
                if not member.goes_alone:
                    queue.gather()
                return queue.take()
        return []

    def _lead(self, queue: _Queue, group: list[Member], execute: Execute) -> None:
        start = time.monotonic()
        try:
            results = iter(execute([piece for member in group for piece in member.work]))
        except Exception:
            if len(group) == 1:
                raise
            with self._lock:
                queue.retry_alone()
            return
        with self._lock:
            queue.patience = max((time.monotonic() - start) / 2, LEAST_PATIENCE)
            for member in group:
                member.results = [next(results) for _ in member.work]
                member.wake.notify()
            queue.returning.update(member for member in group if member.queue is queue)
            queue.running = []
            queue.wake_head()
