"""A simulated request, and the work that a step does on a batch of them."""

from elasticllm.core.pool.lead import Progress

# A step's tokens, its rows of logits, and its sequences of one token. Then come the `context` and
# the `pairs` that StepCosts.seconds takes.
Work = tuple[int, int, int, int, int]


class Job:
    """A request without its token ids. While it runs, only its scheduler knows how far it is."""

    __slots__ = (
        *("index", "arrival", "prompt", "full_length", "length", "computed", "blocks", "offset"),
        *("queued_at", "started_at", "first_at", "last_at", "longest_gap", "is_decoding"),
        *("table_lens", "window_start"),
    )

    def __init__(
        self, index: int, queued_at: float, arrival: float, prompt: int, output: int
    ) -> None:
        self.index = index
        self.arrival, self.queued_at = arrival, queued_at  # at the client, and at its leader
        self.prompt = self.length = prompt
        self.full_length = prompt + output
        self.computed = self.blocks = self.offset = self.window_start = 0
        self.table_lens: tuple[int, ...] = ()  # It divides `blocks`, if there are several tables.
        self.started_at = self.first_at = self.last_at = -1.0
        self.longest_gap = 0.0
        self.is_decoding = False  # If it is, it has been decoding since `last_at`.

    def progress(self, last_at: float) -> Progress:
        return Progress(self.length - self.prompt, self.first_at, last_at)
