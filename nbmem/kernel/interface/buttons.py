"""The buttons under flags and cards. Core ipywidgets only, which Colab renders unaided."""

import functools
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import ipywidgets
from IPython.display import display

import nbmem
from nbmem import options, render
from nbmem.faults import FaultBoundary
from nbmem.kernel.hooks import tracker
from nbmem.kernel.session import Session
from nbmem.model.errors import BadInput
from nbmem.render.blocks import Card, Prose

_MAX_ROWS = 30
_MAX_BUTTONS = 3
_RETRY_SECONDS = 0.1
_WIDGET = "application/vnd.jupyter.widget-view+json"

_rows: deque[Any] = deque()


def show(session: Session, actions: Sequence[str]) -> None:
    """One button for each action, such as `free model`; its result appears beneath."""
    result = ipywidgets.HTML(layout={"margin": "0"})
    buttons = [_button(session, action, result) for action in actions[:_MAX_BUTTONS]]
    _rows.append(ipywidgets.VBox([ipywidgets.HBox(buttons), result]))
    display_widget(_rows[-1])
    if len(_rows) > _MAX_ROWS:
        close_widget(_rows.popleft())


def display_widget(widget: Any, text: str = "") -> None:
    """`text` is what a saved notebook shows in its place."""
    widget.add_class("nbmem-widget")  # the extension hides it once its kernel is gone
    view = {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}
    display({_WIDGET: view, "text/plain": text}, raw=True)


def close_widget(widget: Any) -> None:
    """Closes a widget and its parts, which ipywidgets would otherwise keep for ever."""
    for child in getattr(widget, "children", ()):
        close_widget(child)
    for part in filter(None, [widget.layout, getattr(widget, "style", None), widget]):
        part.close()


def on_main_thread(session: Session, action: Callable[[], object]) -> None:
    """Runs a click between cells: it may arrive on a subshell's thread, or while a cell awaits."""
    loop = session.shell.kernel.io_loop
    if threading.current_thread() is not threading.main_thread():
        loop.add_callback(on_main_thread, session, action)
    elif tracker.running_cell():
        loop.call_later(_RETRY_SECONDS, on_main_thread, session, action)
    else:
        action()


def _button(session: Session, action: str, result: Any) -> Any:
    args = options.magic_parser().parse_args(options.split(action))
    label = "Close figures" if args.figures else "Free memory"
    button = ipywidgets.Button(
        description=f"Delete {', '.join(args.names)}" if args.names else label,
        tooltip=f"%nbmem {action}",
        layout={"width": "auto", "margin": "0 6px 2px 0"},
        style={"button_color": "rgba(139,148,158,0.14)"},
    )
    free = functools.partial(_free, args.names, args.figures, result)
    button.on_click(lambda _: on_main_thread(session, free))
    return button


def _free(names: list[str], figures: bool, result: Any) -> None:
    with FaultBoundary("freeing memory"):
        try:
            result.value = render.to_html(nbmem.free(*names, figures=figures))
        except BadInput as error:
            result.value = render.to_html(Card([Prose(str(error))], "warning"))
