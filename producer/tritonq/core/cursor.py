"""Where a caller resumes a stream: a part's `cursor`, and the id of a server-sent event."""

import re
from typing import NamedTuple, Self

_TEXT = re.compile(r"([0-9]{1,13})(?:-([0-9]{1,6}))?")


class Cursor(NamedTuple):
    """Its text is "12" after 12 rows, or for example "12-483920" after 12 responses of a decoupled model."""

    position: int = 0
    stamp: str = ""
    """The stamp of the last response that was read. It shows whether Redis still has that very response.

    Older workers write no stamps and older clients' cursors have none. Then nothing is checked.
    """

    @classmethod
    def parse(cls, text: object) -> Self | None:
        match = _TEXT.fullmatch(text) if isinstance(text, str) else None
        return cls(int(match[1]), match[2] or "") if match else None

    def __str__(self) -> str:
        return f"{self.position}-{self.stamp}" if self.stamp else str(self.position)
