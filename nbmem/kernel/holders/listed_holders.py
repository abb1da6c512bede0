"""The largest holders as the journal has them, kept free of those that are gone."""

import sys
from collections.abc import Collection

from nbmem.kernel.holders import shell_caches
from nbmem.kernel.session import Session
from nbmem.model.holders import Holder


class ListedHolders:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._measured: list[tuple[Holder, int]] = []
        """Each with the id of its object; for an error's locals, of the error."""
        self._published: list[Holder] | None = None

    def replace(self, measured: list[tuple[Holder, int]]) -> None:
        error = id(vars(sys).get("last_value"))
        self._measured = [(h, error if h.kind == "traceback" else key) for h, key in measured]
        self._published = None
        self.update()

    def update(self, deleting: Collection[str] = ()) -> None:
        """`deleting` are names that the next cell deletes, which may be the kernel's last."""
        present = [
            holder
            for holder, identity in self._measured
            if holder.name not in deleting and self._is_present(holder, identity)
        ]
        if present != self._published:
            self._published = present
            self._session.publish("holders", present)

    def _is_present(self, holder: Holder, identity: int) -> bool:
        shell = self._session.shell
        match holder.kind:
            case "variable":
                return id(shell_caches.namespace(shell).get(holder.name)) == identity
            case "output" if holder.name.startswith("Out["):
                return id(shell_caches.output_of(shell, holder.execution_count)) == identity
            case "traceback":
                return id(vars(sys).get("last_value")) == identity
        return True
