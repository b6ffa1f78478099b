"""The faults, and a seeded plan of them."""

import itertools
import random
from dataclasses import dataclass

KINDS = ("kill", "freeze", "cut", "reset")  # a cut link is silent, and a reset one is not
ROLES = ("leader", "follower", "newcomer")  # outside a reshape, the newcomer is the spare
# "form" is in the recovery from a kill, as a second fault.
STEPS = ("prepare", "copy", "switch", "release", "form", "outside")
MAX_WIDTH = 3
POISON, SLOW = 258, 259  # tokens that make a step fail, or outlast every time limit


@dataclass(frozen=True)
class Fault:
    kind: str
    role: str
    step: str
    width: int  # of the group before it
    change: int | str | None = None  # the reshape: to a width, or off the "leader" or a "follower"
    point: int = 0  # how many of the step's points pass before it
    stall_s: float = 0  # how long the driver stays at that point, while the others react
    seconds: float | None = None  # of a freeze or cut; None lasts until the victim is given up
    out_of_reach: bool = False  # the controller cannot end the victim, which then comes back late

    def __str__(self):
        text = f"{self.kind} {self.role} in {self.step}[{self.point}], width {self.width}"
        if self.change:
            text += f" -> {self.change}"
        if self.kind in ("freeze", "cut"):
            text += f", for {self.seconds:.1f} s" if self.seconds else ", for long"
            text += ", out of reach" * self.out_of_reach
        return text

    @property
    def final_width(self):
        return self.change if isinstance(self.change, int) else self.width

    @property
    def must_go_unnoticed(self):
        """No request may even have to resume."""
        is_early = self.step in ("prepare", "copy", "outside")
        return self.kind == "corrupt" or (self.role == "newcomer" and is_early)


def _draw(rng, width, kind, role, step):
    if width == 1 and (role == "follower" or step == "form"):
        width = 2
    changes = [*range(width + 1, MAX_WIDTH + 1), "leader", *["follower"] * (width > 1)]
    if role != "newcomer":
        changes += range(1, width)
    seconds = rng.uniform(0.1, 1.5) if rng.random() < 0.7 else None
    return Fault(
        kind=kind,
        role=role,
        step=step,
        width=width,
        change=None if step in ("form", "outside") else rng.choice(changes),
        point=rng.randrange(2 * width + 3),
        stall_s=rng.choice([0, 0.3]),
        seconds=seconds,
        out_of_reach=not seconds and rng.random() < 0.7,
    )


def plan(seed):
    """Every case once, in a random order, and then again."""
    rng, width = random.Random(seed), 1
    cases = list(itertools.product(KINDS, ROLES, STEPS))
    cases += [("corrupt", "leader", step) for step in ("copy", "switch")] * 4  # where chunks flow
    while True:
        for case in rng.sample(cases, len(cases)):
            yield (fault := _draw(rng, width, *case))
            width = fault.final_width
