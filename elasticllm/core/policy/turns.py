"""Whether a group's last narrowing had to be undone."""

from math import inf
from typing import NamedTuple


class Turn(NamedTuple):
    width: int
    narrowed_at: float = -inf
    was_undone: bool = False

    def after(self, width: int, now: float, soon_s: float) -> "Turn":
        if width < self.width:
            return Turn(width, now)
        is_undone = width > self.width and now - self.narrowed_at < soon_s
        return Turn(width, self.narrowed_at, self.was_undone or is_undone)
