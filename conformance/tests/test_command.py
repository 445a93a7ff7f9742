"""`archzoo check` for plugins: options, exit status and reports."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser

import pytest
import torch

from archzoo.kernels.reference.backend import TorchBackend
from archzoo.registry.plugins import _plugins
from archzoo_conformance import router_ties
from archzoo_conformance.comparison import PLAIN
from archzoo_conformance.reports import html
from archzoo_conformance.results import Report
from archzoo_conformance.scenarios import Scenario
from wrong_plugins import ignoring

GPT2 = {"vocab_size": 97, "n_embd": 48, "n_layer": 2, "n_head": 4}
QUICK = "--device", "cpu", "--backend", "torch", "--dtype", "fp32", "--check", "prefill"
HOSTILE = "<script>document.title='run'</script>[bold red]x[/] \x1b[31m"


def slip(architecture, edit):
    class Slipped(architecture.entry_class):
        def __init__(self, config):
            super().__init__(config)
            edit(self, config)

    return replace(architecture, entry_class=Slipped)


def narrow(model, config):
    model.blocks[1].attn.window = 8


@pytest.mark.slow
def test_a_whole_plugin_passes_and_says_what_it_skipped():
    """In a process of its own, since it forks."""
    words = "check", "--plugin", "gpt2", "--device", "cpu", "--backend", "torch", "--json"
    ran = subprocess.run([sys.executable, "-m", "archzoo", *words], stdout=subprocess.PIPE)
    report = json.loads(ran.stdout)
    results = [result for subject in report["subjects"] for result in subject["results"]]
    assert [(r["reason"], r["replay"]) for r in results if r["status"] == "failed"] == []
    assert (ran.returncode, report["passed"], report["schema_version"]) == (0, True, 1)
    names = [subject["name"] for subject in report["subjects"]]
    assert names == ["gpt2", "gpt_bigcode", "gpt_neo", "openai-gpt"]
    for subject in Report.model_validate(report).subjects[:2]:
        passed = [result for result in subject.results if result.status == "passed"]
        assert len({result.check for result in passed}) == 14
        assert {result.dtype for result in passed} == {"float32", "bfloat16", "float16"}
        assert all(result.reason for result in subject.results if result not in passed)


def test_a_report_of_the_first_release_still_opens():
    result = {"check": "keys", "case": "example 0 with mlp_bias=true", "status": "passed"}
    subject = {"name": "llama", "plugin": "llama", "results": [result], "status": "passed"}
    old = {"schema_version": 1, "kind": "plugins", "versions": {}, "settings": {}, "passed": True}
    report = Report.model_validate_json(json.dumps(old | {"subjects": [subject]}))
    assert report.passed and report.subjects[0].keys is None and "1/1" in html.render(report)


def test_absent_back_ends_and_an_empty_budget_are_skipped(command, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    words = "--architecture", "gptj", "--device", "cpu", "--dtype", "fp32", "--budget", 0
    ran = command("check", *words, "--check", "prefill,drawn")
    assert ran.status == 0 and "budget 0" in ran.out
    assert "skipped the triton backend" in ran.out and "the budget is 0" in ran.out


def test_a_failure_names_its_place_and_a_command_that_repeats_it(command, family, registered):
    registered(slip(family("llama"), narrow))
    ran = command("check", "--plugin", "script", *QUICK)
    assert ran.status == 1 and "block 1, attention (attn)" in ran.out and "position 8" in ran.out
    again = command(*shlex.split(re.search("replay: archzoo (.*)", ran.out)[1]))
    assert again.out == ran.out


def test_a_drawn_failure_is_shrunk_and_replayed(command, family, registered):
    def assume_two_key_heads(model, config):
        model.blocks[1].attn.window = None if config.num_key_value_heads == 2 else 3

    registered(slip(family("llama"), assume_two_key_heads))
    words = "check", "--plugin", "script", *QUICK[:-1], "prefill,drawn", "--budget", 30, "--json"
    fixed, drawn = command(*words).json["subjects"][0]["results"]
    assert (fixed["status"], drawn["status"]) == ("passed", "failed")
    replay = shlex.split(drawn["replay"])
    case = json.loads(replay[-1])
    assert [sum(request) for request in case["batch"]] == [4]
    assert case["config"]["num_attention_heads"] == case["config"]["num_key_value_heads"] == 1
    (again,) = command(*replay[1:], "--json").json["subjects"][0]["results"]
    assert again["verdict"] == drawn["verdict"]


def test_a_plugin_that_raises_fails_and_stops_nothing(command, family, registered):
    def crash(model, config):
        print("a plugin's noise")
        model.blocks[0].forward = lambda h: 1 / 0

    registered([slip(family("llama"), crash), family("qwen2")])
    ran = command("check", "--plugin", "script", *QUICK, "--json", "--jobs", 1)
    broken, right = ran.json["subjects"]
    assert (ran.status, broken["status"], right["status"]) == (1, "failed", "passed")
    assert re.match(r"ZeroDivisionError.*at test_command.py:\d+", broken["results"][0]["reason"])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
def test_a_plugin_that_kills_its_process_fails(command, family, registered):
    registered([slip(family("llama"), lambda *_: os._exit(1)), family("qwen2")])
    ran = command("check", "--plugin", "script", *QUICK, "--jobs", 2)
    assert ran.status == 1 and "a process died" in ran.out


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
def test_processes_that_share_an_architecture_report_what_one_does(command, family, registered):
    registered(ignoring(family("gpt2", examples=[GPT2]), "scale_attn_weights"))
    words = "check", "--plugin", "script", "--device", "cpu", "--backend", "torch", "--json"
    alone, shared = (command(*words, "--jobs", jobs) for jobs in (1, 3))
    assert alone.status == shared.status == 1 and shared.json == alone.json
    assert {"prefill", "keys", "drawn"} < {r["check"] for r in alone.json["subjects"][0]["results"]}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
def test_a_share_that_kills_its_process_fails(command, family, registered):
    def die(model, config):
        model.blocks[0].forward = lambda h: os._exit(1)

    registered(slip(family("llama"), die))
    ran = command("check", "--plugin", "script", *QUICK, "--jobs", 2)
    assert ran.status == 1 and "a process died" in ran.out


def test_a_plugin_that_does_not_import_fails(command, family, monkeypatch):
    monkeypatch.setattr(_plugins, "provided", {"llama": [family("llama")]})
    monkeypatch.setitem(_plugins.failures, "broken", ImportError("no module named x"))
    ran = command("check", *QUICK)
    assert ran.status == 1 and "ImportError: no module named x" in ran.out


def test_nothing_checked_is_no_pass(command, family, registered):
    registered(family("llama", examples=[]))
    ran = command("check", "--plugin", "script", "--json")
    assert (ran.status, ran.json["passed"]) == (2, False) and "no examples" in ran.err


@pytest.mark.parametrize(("wrong", "status"), [(1, "passed"), (12, "failed")])
def test_one_unlucky_sample_does_not_decide_sixteen_bits(
    wrong, status, family, results, monkeypatch
):
    def run(self, model):
        return [logits * (1.1 if i < wrong else 1) for i, logits in enumerate(right(self, model))]

    right = Scenario.run
    monkeypatch.setattr(Scenario, "run", run)
    (found,) = results(family("llama"), "prefill", targets=[PLAIN._replace(dtype=torch.bfloat16)])
    assert found.status == status and "12 samples" in found.notes[-1]
    assert found.verdict.bound == 1.5 * found.verdict.reference_error


def test_a_tie_between_experts_may_fall_either_way(family, results, monkeypatch):
    right, margins = TorchBackend.route, []

    def route(self, logits, top_k, normalize):
        """Gives the closest call of all to the runner-up."""
        values, experts = (found[:, -2:] for found in logits.topk(top_k + 1))
        gaps = values[:, :1] - values[:, 1:]
        margins.append(gaps.min().item())
        values = torch.where(gaps < router_ties.MARGIN, values.flip(1), values)
        return right(self, logits.scatter(1, experts, values), top_k, normalize)

    olmoe = family("olmoe", {"num_experts": 6, "num_experts_per_tok": 2})
    monkeypatch.setattr(TorchBackend, "route", route)
    monkeypatch.setattr(router_ties, "MARGIN", 0)
    assert next(results(olmoe, "prefill")).notes == []
    monkeypatch.setattr(router_ties, "MARGIN", min(margins) * 1.01)
    (found,) = results(olmoe, "prefill")
    assert found.status == "passed" and "1 ties" in found.notes[0], found
    monkeypatch.setattr(router_ties, "_TRIES", 0)
    assert next(results(olmoe, "prefill")).status == "failed"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--plugin nope", "no plugin is named 'nope'"),
        ("--architecture nope", "no architecture is named 'nope'"),
        ("--check nope", "no check is named 'nope'"),
        ("--dtype int4", "not supported"),
        ("--dtype auto", "no dtype of its own"),
        ("--device cpu --backend flashinfer", "cannot run on cpu"),
        ("--reference other", "needs a MODEL"),
        ("model --budget 3", "is for plugins"),
        ("model --max-kl 1", "--reference"),
        ("model --reference other --max-kl nan", "--max-kl"),
        ("model --dtype fp32,bf16", "one dtype"),
        ("--html no/such/folder/page.html", "--html"),
        ("--replay {}", "--architecture"),
        ("--architecture llama --replay {", "--replay takes a case"),
    ],
)
def test_bad_input(words, message, command):
    ran = command("check", *words.split())
    assert (ran.status, ran.out, ran.err.count("\n")) == (2, "", 1) and message in ran.err


def test_help_and_the_pytest_plugin_import_nothing_heavy():
    script = (
        "import sys, archzoo_conformance.cli, archzoo_conformance.scaffold\n"
        "import archzoo_conformance.pytest_plugin\n"
        "print(*{'torch', 'transformers', 'hypothesis', 'pydantic', 'jinja2'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script]).strip() == b""


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def hostile_report(command, family, registered, tmp_path):
    right = family("llama")
    registered(
        [slip(family("llama", {"name": HOSTILE}), narrow), replace(right, model_type=HOSTILE)]
    )
    path = tmp_path / "report.html"
    return command("check", "--plugin", "script", *QUICK, "--jobs", 1, "--html", path), path


def test_names_stay_text_and_the_page_stands_alone(hostile_report):
    ran, path = hostile_report
    page, shown = Page(path.read_text()), HOSTILE.replace("\x1b", "\\x1b")
    assert shown in ran.out and shown in page.text and "\x1b" not in ran.out
    assert "script" not in page.tags and all(link.startswith("#") for link in page.links)
    assert page.tags.count("svg") == 2 and "block 1, attention" in page.text


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_the_page_in_a_browser(hostile_report, tmp_path):
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking "
    flags += "disable-component-update disable-sync dump-dom"
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    words = [*(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'profile'}"]
    dom = subprocess.check_output(
        ["chromium", *words, hostile_report[1].as_uri()], text=True, timeout=120
    )
    assert "<title>archzoo check: failed</title>" in dom and Page(dom).tags.count("polyline") == 4
