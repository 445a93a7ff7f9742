"""`archzoo chat` as a real process at a pseudo-terminal."""

import json
import os
import select
import subprocess
import sys

import pytest

pty = pytest.importorskip("pty")
RECORDING = """
import json, sys, archzoo
from archzoo.cli.main import main

log, stream = sys.argv.pop(), archzoo.Model.stream

def record(self, messages, sampling):
    with open(log, "w") as file:
        json.dump([message["content"] for message in messages[::2]], file)
    return stream(self, messages, sampling=sampling)

archzoo.Model.stream = record
main()
"""
BRACKETED_PASTE_ON = b"\x1b[?2004h"
"""What each new prompt starts with."""


@pytest.mark.slow
def test_a_paste_is_one_message_and_ctrl_c_keeps_the_conversation(checkpoint, tmp_path):
    screen = b""

    def wait_for_prompt():
        nonlocal screen
        while BRACKETED_PASTE_ON not in screen:
            assert select.select([keys], [], [], 120)[0], screen
            screen += os.read(keys, 4096)
        screen = screen.partition(BRACKETED_PASTE_ON)[2]

    def history_after(typed, prompts=1):
        os.write(keys, typed.encode())
        for _ in range(prompts):
            wait_for_prompt()
        return json.loads(log.read_text())

    keys, terminal = pty.openpty()
    log, streams = tmp_path / "log.json", dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    command = sys.executable, "-c", RECORDING, "chat", checkpoint, "--max-new-tokens", "1", log
    with subprocess.Popen(command, env=os.environ | {"TERM": "xterm"}, **streams) as process:
        try:
            assert history_after("early\n\npaste\n", prompts=2) == ["early\n\npaste"]
            assert history_after("/clear\ra\r/clear\rb\r", prompts=4) == ["b"]
            assert history_after("\x1b[200~  c\r\ré\x1b[201~?\r") == ["b", "  c\n\né?"]
            assert history_after("half\x03") == ["b", "  c\n\né?"]
            assert history_after("d\x1b\re\r") == ["b", "  c\n\né?", "d\ne"]
            os.write(keys, b"\x04")
            assert process.wait(120) == 0
        finally:
            process.kill()
            os.close(keys)
            os.close(terminal)
