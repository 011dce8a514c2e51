"""What the store should do, in plain Python. It says which claims are allowed, and leaves their order to the store."""

from dataclasses import dataclass, field

MANAGER, ON_FINISH = -1, -2
BATCH = 3  # The test shrinks the store's batches to this, so that other steps fall between those of one task.


@dataclass
class Item:
    state: str = "pending"
    retries: int = 0
    result: int | None = None
    delayed: bool = False


@dataclass
class Message:
    delayed: bool = False
    owner: int | None = None
    token: int | None = None
    reserved: bool = False
    deaths: int = 0
    lapsed: bool = False

    @property
    def started(self):
        return self.owner and not self.reserved


@dataclass
class Task:
    """`cursor` is where the next batch of dispatching or clearing starts. `closes` lists every close so far."""

    items: list[Item]
    frozen: bool
    max_failed: int | None
    has_finish: bool
    state: str = "pending"
    ending: str | None = None
    started: bool = False
    clearing: bool = False
    cursor: int = 0
    finish_failed: bool = False
    failed_before: int = 0
    stopped_as: str | None = None
    unlisted: bool = False  # It was added to, though its listing had never ended.
    closes: list[str] = field(default_factory=list)
    messages: dict[int, Message] = field(default_factory=lambda: {MANAGER: Message()})

    @property
    def closed(self):
        return self.state in ("completed", "failed", "cancelled")

    @property
    def active(self):
        return self.state in ("pending", "processing")

    @property
    def total(self):
        return len(self.items) if self.frozen else 0

    def count(self, state):
        return sum(item.state == state for item in self.items)

    def holds(self, position, token):
        return position in self.messages and self.messages[position].token == token

    def claimable(self):
        waiting = [at for at, message in self.messages.items() if not (message.owner or message.delayed)]
        return [] if self.clearing else waiting

    def store_listed(self, count, last):
        self.items += [Item() for _ in range(count)]
        self.frozen = last
        self.advance()

    def dispatch(self):
        """Returns how many positions are left."""
        if not (self.active and self.frozen):
            return 0
        self.state, self.started = "processing", True
        self._enqueue(self._next_batch())
        return self.total - self.cursor

    def settle(self, position, token, outcome, delayed=False):
        """One outcome of a set. `advance` follows the whole set."""
        if not self.holds(position, token):
            return
        message = self.messages[position]
        if outcome in ("died", "lapsed") and not message.reserved:
            # Having only a process to itself does not make it answer for the loss of the whole worker.
            message.deaths += message.deaths < 2 or message.lapsed or outcome == "died"
            message.lapsed |= outcome == "lapsed"
            outcome = "failed" if message.deaths >= 4 else outcome
        elif outcome == "probed":
            outcome = "retry"
        elif outcome == "paused":
            self.pause()

        if position == ON_FINISH:
            again, self.finish_failed = outcome not in ("succeeded", "failed"), outcome == "failed"
        elif position == MANAGER:
            if outcome == "failed":
                self.stop("failed")
            again = self.active and (outcome != "succeeded" or self.dispatch() > 0 or not self.frozen)
        else:
            item = self.items[position]
            item.retries += outcome == "retry"
            item.delayed = delayed
            if outcome in ("succeeded", "failed"):
                item.state, item.result = outcome, token if outcome == "succeeded" else None
            elif self.state == "cancelling":
                item.state = "cancelled"
            again = item.state == "pending" and self.active
        if again:
            self.messages[position] = Message(delayed, deaths=message.deaths, lapsed=message.lapsed)
        else:
            self.messages.pop(position, None)

    def advance(self):
        """Stop the task if too many have failed, and close it if every item has ended."""
        if self.closed:
            return
        if (
            not self.ending
            and self.max_failed is not None
            and self.count("failed") - self.failed_before > self.max_failed
        ):
            self.stop("failed")
        elif not self.count("pending") and (self.frozen or (self.ending and not self.clearing)):
            self.stopped_as = self.ending or self.stopped_as
            left_out = "failed" if self.unlisted else self.count("cancelled") and self.stopped_as
            self.state, self.ending, self.clearing = self.ending or left_out or "completed", None, False
            self.closes.append(self.state)
            self.messages = {ON_FINISH: Message()} if self.has_finish else {}

    def pause(self):
        if self.active:
            self.state = "paused"
            if MANAGER in self.messages and not self.messages[MANAGER].started:
                del self.messages[MANAGER]
            self._start_clearing()

    def stop(self, ending):
        if not (self.closed or self.ending):
            self.state, self.ending = "cancelling", ending
            self.messages.pop(MANAGER, None)
            self._start_clearing()

    def control(self, action):
        """Returns whether the state allows the action."""
        if (action == "retry" and not self.closed) or (action in ("pause", "resume") and self.ending):
            return False
        if action == "pause":
            self.pause()
        elif action == "cancel":
            self.stop("cancelled")
        elif action == "resume" and self.state == "paused":
            self._restart()
        elif action == "retry" and (
            self.state != "completed" or self.count("succeeded") < self.total or self.finish_failed
        ):
            self._take_back([at for at, item in enumerate(self.items) if item.state != "succeeded"], first=0)
        return True

    def edit(self, added, redone):
        """Add that many items, or run those at these positions again. Returns how many, or None if it is refused."""
        if self.ending or not (self.frozen or self.closed):
            return None
        ended = [at for at in redone if self.items[at].state != "pending"]
        if ended or added:
            self.unlisted |= not self.frozen
            first, self.frozen = min([*ended, self.total]), True
            self.items += [Item() for _ in range(added)]
            self._take_back(ended, first)
        return added + len(ended)

    def clear_batch(self):
        if not self.clearing:
            return
        for position in self._next_batch():
            if position not in self.messages or not self.messages[position].started:
                self.messages.pop(position, None)
                if self.ending and self.items[position].state == "pending":
                    self.items[position].state = "cancelled"
        if self.ending and not self.frozen:
            self.items = []
        self.clearing = self.cursor < self.total
        self.advance()

    def clear_all(self):
        while self.clearing:
            self.clear_batch()

    def lose_and_repair(self, position):
        """A message is deleted by hand, and a sweep follows."""
        del self.messages[position]
        if position == ON_FINISH:
            self.messages[position] = Message()
        elif self.ending:
            self._start_clearing()
            self.clear_all()
        elif position >= 0 and self.state == "processing" and position < self.cursor:
            self._enqueue([position])
        elif position == MANAGER:
            self.advance()
            if self.state == "pending" or (self.active and self.cursor < self.total):
                self.messages[position] = Message()

    def sweep_after_a_day(self):
        """Every claim has passed its timeout, and nothing has moved."""
        if self.state == "paused" or self.clearing or any(message.delayed for message in self.messages.values()):
            return
        if self.closed:
            self.finish_failed |= self.messages.pop(ON_FINISH, None) is not None
        else:
            self.state, self.ending, self.messages = "cancelling", self.ending or "failed", {}
            self._start_clearing()

    def _start_clearing(self):
        self.clearing, self.cursor = True, 0
        self.clear_batch()

    def _take_back(self, positions, first):
        self.failed_before = max(self.failed_before - sum(self.items[at].state == "failed" for at in positions), 0)
        for at in positions:
            self.items[at] = Item()
        if self.closed:
            self.messages, self.finish_failed, self.failed_before = {}, False, self.count("failed")
            self._restart()
            self.cursor = first
        elif self.active:
            self.cursor = min(self.cursor, first)
            self.messages.setdefault(MANAGER, Message())

    def _restart(self):
        self.state = "processing" if self.started else "pending"
        self.clearing, self.cursor = False, 0
        self.messages.setdefault(MANAGER, Message())

    def _next_batch(self):
        start, self.cursor = self.cursor, min(self.cursor + BATCH, self.total)
        return range(start, self.cursor)

    def _enqueue(self, positions):
        for position in positions:
            if self.items[position].state == "pending":
                self.messages.setdefault(position, Message(self.items[position].delayed))
