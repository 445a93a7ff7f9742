"""Reading a message at a terminal, with editing and history. A paste is one message."""

from collections.abc import Callable, Container
from itertools import takewhile

from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output
from prompt_toolkit.output.vt100 import Vt100_Output


def line_editor(commands: Container[str]) -> Callable[[str], str]:
    """A replacement for `input`. A line that is one of `commands` is never joined to another."""
    keys = KeyBindings()

    @keys.add("enter")
    def send(event: KeyPressEvent) -> None:
        # Text pasted before the prompt appeared is not bracketed, so its newlines arrive as Enter.
        queued = (press.data for press in event.key_processor.input_queue)
        following = "".join(takewhile(lambda key: len(key) == 1 and _is_text(key), queued))
        buffer, lines = event.current_buffer, following.strip().splitlines()
        if lines and lines[0] not in commands and buffer.text.strip() not in commands:
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    output = create_output(always_prefer_tty=True)
    if isinstance(output, Vt100_Output):
        output.enable_cpr = False  # only menus need the cursor's position, and asking can stall
    return PromptSession[str](key_bindings=keys, output=output).prompt


def _is_text(key: str) -> bool:
    return key >= " " or key in "\t\r\n"
