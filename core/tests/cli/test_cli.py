"""The `archzoo` command: in this process where that will do, and as a real one where not."""

import inspect
import json
import os
import signal
import subprocess
import sys
from contextlib import redirect_stdout

import pytest

import archzoo
import tiny_models
from archzoo.cli import main
from archzoo.cli.loading import Loading
from tiny_models import edit_json, editing_weights, install

COMMAND = [sys.executable, "-m", "archzoo"]
HOSTILE = "[bold]\x1b]0;title\x07\x9b2J[/red]"


@pytest.fixture
def talker(folder):
    """A model that much prefers letters."""
    letters = tiny_models.byte_level().encode("abcdefgijkmnopqrstuvxyz").ids[1:]
    with editing_weights(folder) as tensors:
        tensors["lm_head.weight"][letters] *= 100
        tensors["lm_head.weight"] /= 20
    return folder


def assert_refused(result, *words):
    status, out, err = result
    assert (status, out) == (2, "")
    assert err.startswith("archzoo: ") and err.count("\n") == 1
    assert all(word in err for word in words), err


def test_help_imports_nothing_heavy_and_no_plugin():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], "--help"], capture_output=True, text=True
    )
    imported = {line.split("|")[-1].strip().split(".")[0] for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "numpy", "transformers", "pydantic", "archzoo_llama"}
    assert all(f"\n  {name} " in done.stdout for name in ("generate", "chat", "list", "explain"))
    assert "failed to load" not in done.stdout


def test_version_and_usage_errors(run):
    assert run("--version") == (0, f"archzoo {archzoo.__version__}\n", "")
    for arguments in ["frobnicate"], ["generate"], ["list", "--no-such-option"]:
        status, out, err = run(*arguments)
        assert (status, out) == (2, "") and "Error" in err


def test_generate_gives_what_the_library_gives(run, talker):
    model = archzoo.load(talker, "cpu")
    options = [
        "--max-new-tokens",
        "9",
        "--temperature",
        "2",
        "--top-k",
        "9",
        "--top-p",
        "0.9",
        "--seed",
        "3",
        "--device",
        "cpu",
    ]
    sampling = archzoo.Sampling(max_new_tokens=9, temperature=2, top_k=9, top_p=0.9, seed=3)
    [text] = model.generate("é", sampling=sampling)
    [answer] = model.chat([{"role": "user", "content": "é"}], sampling=sampling)
    for flags, expected in ([], text), (["--chat"], answer):
        cut = "archzoo: the answer was cut short after 9 tokens by --max-new-tokens\n" * len(flags)
        assert run("generate", talker, "é", *options, *flags) == (0, expected.text + "\n", cut)
        status, out, _ = run(
            "generate", talker, "-", *options, *flags, "--json", stdin="é".encode()
        )
        assert (status, json.loads(out)) == (0, vars(expected))
    stopped = run("generate", talker, "é", *options, "--stop", "!", "--stop", text.text[4:])
    assert stopped[1] == text.text[:4] + "\n"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_a_prompt_on_stdin_as_windows_saves_it(run, checkpoint, model, encoding):
    command = "generate", checkpoint, "-", "--max-new-tokens", 0, "--json"
    out = run(*command, stdin="été\r\nhiver".encode(encoding))[1]
    assert json.loads(out)["prompt_token_ids"] == model.tokenizer.encode("été\nhiver")


@pytest.mark.parametrize(
    ("arguments", "word"),
    [
        (["a", "--temperature", "-1"], "temperature"),
        (["a", "--dtype", "int3"], "int3"),
        (["a", "--plugin", "nobody"], "nobody"),
        (["a long prompt", "--max-length", "4", "--json"], "max_length is 4"),
        (["\udcff"], "Unicode"),
        (["-"], "UTF-8"),
    ],
)
def test_bad_input_is_one_line_and_status_2(run, checkpoint, arguments, word):
    assert_refused(run("generate", checkpoint, *arguments, stdin=b"\xff"), word)


@pytest.mark.parametrize("command", [["generate", "a"], ["chat"], ["explain"]], ids=str)
def test_a_checkpoints_names_are_never_escapes_or_markup(run, folder, command):
    edit_json(folder / "config.json", quantization_config={"quant_method": HOSTILE + "\nmore"})
    assert_refused(
        run(command[0], folder, *command[1:]), r"[bold]\x1b]0;title\x07\x9b2J[/red] more"
    )


def test_generated_text_and_config_keys_are_never_escapes(run, folder, monkeypatch):
    edit_json(folder / "config.json", **{HOSTILE: 1})
    monkeypatch.setattr(archzoo.Model, "stream", lambda *_, **__: (c for c in HOSTILE))
    for result in (
        run("explain", folder),
        run("generate", folder, "a"),
        run("chat", folder, stdin=b"a"),
    ):
        assert r"[bold]\x1b]0;title\x07\x9b2J[/red]" in result[1]


def test_a_warning_is_one_plain_line(run, folder):
    edit_json(folder / "config.json", architectures=["OtterForCausalLM"])
    status, out, err = run("explain", folder, "--json")
    assert (status, json.loads(out)["model_type"]) == (0, "llama")
    assert err.startswith("archzoo: warning: no plugin knows") and err.count("\n") == 1


def test_chat_keeps_the_history_and_uses_the_checkpoints_sampling(run, talker):
    edit_json(talker / "generation_config.json", do_sample=True, temperature=3.0, top_k=5)
    model = archzoo.load(talker, "cpu")

    def answer(*turns, **options):
        roles = "system", "user", "assistant", "user"
        messages = [{"role": r, "content": text} for r, text in zip(roles, turns, strict=False)]
        return model.chat(messages, 8, seed=1, **{"temperature": 3.0, "top_k": 5} | options)[0].text

    command = (
        "chat",
        talker,
        *["--system", "brief", "--max-new-tokens", "8", "--seed", "1", "--device", "cpu"],
    )
    first, greedy = answer("brief", "one"), answer("brief", "one", temperature=0)
    expected = [first, answer("brief", "one", first, "two"), answer("brief", "three")]
    status, out, err = run(*command, stdin=b"one\n\ntwo\r\n/clear\nthree\n/exit\nfour\n")
    assert (status, out.splitlines()) == (0, expected)
    assert err == "archzoo: the answer was cut short after 8 tokens by --max-new-tokens\n" * 3
    assert run(*command, "--temperature", 0, stdin=b"one")[1] == greedy + "\n" != first + "\n"


def test_at_a_terminal_an_error_or_ctrl_c_ends_only_the_turn(run, checkpoint, monkeypatch):
    asked = []

    def stream(self, messages, sampling):
        asked.append([message["content"] for message in messages])
        if messages[-1]["content"] == "long":
            raise archzoo.ArchzooError("too long")
        yield "half"
        raise KeyboardInterrupt

    monkeypatch.setattr(archzoo.Model, "stream", stream)
    status, out, err = run("chat", checkpoint, stdin=b"one\nlong\ntwo\n", terminal=True)
    assert (status, out) == (0, "> half\n> > half\n> \n") and "too long" in err
    assert asked[-1] == ["one", "half", "two"]
    assert err.count("cut short by Ctrl-C") == 2


def test_chat_finishes_the_turn_or_says_that_the_context_is_full(run, talker):
    edit_json(talker / "config.json", max_position_embeddings=100)
    [answer] = archzoo.load(talker, "cpu").chat([{"role": "user", "content": "a"}])
    status, out, err = run("chat", talker, stdin="\ufeffa".encode())
    assert len(answer.token_ids) > 64
    assert (status, out) == (0, answer.text + "\n")
    assert f"after {len(answer.token_ids)} tokens by the end of the context" in err
    edit_json(talker / "config.json", eos_token_id=answer.token_ids[-1])
    assert run("chat", talker, stdin=b"a")[::2] == (0, "")


def test_chat_refuses_early_without_a_template_and_a_conversation_too_long(run, folder):
    assert_refused(run("chat", folder, "--max-length", 8, stdin=b"hello\n"), "max_length is 8")
    edit_json(folder / "tokenizer_config.json", drop=["chat_template"])
    assert_refused(run("chat", folder), "no chat template")


def test_list_shows_what_works_and_what_failed_and_keeps_stdout_clear(run, site):
    install(site, "noisy", "print('hello from a plugin')\nimport not_installed")
    status, out, err = run("list", "--json")
    listed = json.loads(out)
    llama = {"model_type": "llama", "class_names": ["LlamaForCausalLM"], "plugin": "llama"}
    assert status == 0 and any(llama.items() <= item.items() for item in listed["architectures"])
    assert listed["failures"] == {"noisy": "ModuleNotFoundError: No module named 'not_installed'"}
    assert "hello from a plugin" in err and "'noisy' failed to load" in err
    rows = [line.split()[:3] for line in run("list")[1].splitlines()]
    assert ["llama", "llama", "LlamaForCausalLM"] in rows


def test_list_searches_every_name(run):
    header, row = run("list", "VipLlava")[1].splitlines()
    assert row.split()[:2] == ["llama", "llama"] and "vipllava" in row and "REFERENCE" in header
    assert "openai-community/gpt2" in run("list", "GPT2LMHead")[1]
    assert_refused(run("list", "otter"), "no installed architecture has 'otter'")


def test_other_packages_add_commands_and_a_broken_one_stops_no_other(run, site):
    commands = {
        "wave": "def run(times: int = 1):\n    'Wave.'\n    print('o/' * times)",
        "broken": "import not_installed",
        "odd": "run = 3",
        "list": "def run(): print('hijacked')",
    }
    for name, source in commands.items():
        install(site, name, source, main.COMMANDS, ":run")
    assert run("wave", "--times", 2) == (0, "o/o/\n", "")
    assert_refused(run("broken", "x", "--json"), "'broken' failed to load", "not_installed")
    assert_refused(run("odd"), "'odd' failed to load")
    assert "LlamaForCausalLM" in run("list")[1]
    status, out, _ = run("--help")
    assert status == 0 and "Wave." in out and out.count("failed to load") == 2


@pytest.mark.parametrize("command", ["check", "new"])
def test_without_conformance_its_commands_say_what_to_install(run, monkeypatch, command):
    monkeypatch.setattr(main, "entry_points", lambda group: [])
    assert_refused(run(command, "x", "--json"), "archzoo-conformance", "pip install")


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and pipes")
@pytest.mark.parametrize(
    ("act", "status"),
    [(lambda p: p.send_signal(signal.SIGINT), 130), (lambda p: p.stdout.close(), 141)],
    ids=["ctrl-c", "closed pipe"],
)
def test_an_interrupt_or_a_closed_pipe_ends_it_quietly(talker, act, status):
    endless = [
        "--max-new-tokens",
        "50000",
        "--max-length",
        "50000",
        "--ignore-eos",
        "--device",
        "cpu",
    ]
    with subprocess.Popen(
        [*COMMAND, "generate", talker, "a", *endless],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        # A shell starts background jobs with SIGINT ignored, and children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert process.stdout.read(1)
        act(process)
        assert (process.stderr.read(), process.wait()) == (b"", status)


def test_the_commands_defaults_are_those_of_load():
    _, *options = inspect.signature(Loading).parameters.values()
    of_load = inspect.signature(archzoo.load).parameters
    assert [option.default for option in options] == [of_load[o.name].default for o in options]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@pytest.mark.parametrize(
    "command",
    [
        "--version",
        "--help",
        "list",
        "explain {model} --json",
        "chat {model} --max-new-tokens 2",
        "generate {model} a",
        "generate {model} --prompts {prompts}",
        "generate {model} --prompts {prompts} --output /dev/full",
    ],
)
def test_a_full_disk_is_one_line(run, checkpoint, tmp_path, command):
    (prompts := tmp_path / "a.txt").write_text("a")
    arguments = [word.format(model=checkpoint, prompts=prompts) for word in command.split()]
    with open("/dev/full", "w") as full, redirect_stdout(full):
        result = run(*arguments, stdin=b"a\n")
    assert_refused(result, "No space left on device")
