"""`%nbmem help`."""

from nbmem.model.help import Help
from nbmem.render.blocks import Card, Heading, Prose, Table


def view(value: Help) -> Card:
    rows = [[f"`{command.usage}`", command.summary] for command in value.commands]
    more = Prose("`%%memwatch?` has its options, and `%config NbMem` the settings.", muted=True)
    return Card([Heading("nbmem's commands"), Table(["", ""], rows), more])
