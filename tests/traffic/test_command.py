"""`optiserve traffic` and `init --traffic`, as a user runs them."""

import io
import json
import re
import shutil
from pathlib import Path

import pytest
import yaml

from optiserve import InputError, describe_traffic, load_config
from optiserve.cli.init import init
from optiserve.cli.traffic import traffic
from optiserve.commands.validate import preview
from optiserve.traffic.metrics_url import is_url
from tests.traffic.pages import page, serving

STUDIES = Path(__file__).parents[2] / "studies"
MODEL = "Qwen/Qwen3-8B"
FIELDS = {"requests", "skipped", "rate", "arrival_cv", "prefix_reuse", "sessions"}
PAGE = page(("m", [100, 300, 900, 4000], [10, 30, 60, 700]), hit_rate=0.1)
ROWS = "".join(f"{1_700_000_000 + 2.5 * n},{100 * (n + 1)},{n + 10}\n" for n in range(40))
FILES = {
    "log.csv": f"timestamp,prompt_tokens,completion_tokens\n{ROWS}1700000200,,\n",
    "answers.jsonl": "".join(
        json.dumps({"prompt": f"Why {n}?" * n, "output_tokens": 9}) + "\n" for n in range(1, 9)
    ),
    "questions.jsonl": '{"prompt": "Why is the sky blue?"}\n{"prompt": "And the sea?"}\n',
    "metrics": PAGE,
}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    """The sources, on a machine with no vLLM, no GPU and no Hub."""
    monkeypatch.setattr("sys.executable", str(tmp_path / "python"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    for name, value in {"PATH": "", "CUDA_VISIBLE_DEVICES": "", "COLUMNS": "100"}.items():
        monkeypatch.setenv(name, value)
    for name, text in FILES.items():
        Path(name).write_text(text)


def workload_of(study):
    return load_config(study).benchmark.runs[0].workload


def pasted(shown, folder):
    """Write a study of the lines from the first comment on, in another folder."""
    folder.mkdir()
    lines = shown[shown.index("\n# ") :]
    (folder / "s.yaml").write_text(f"server: {{model: {MODEL}}}\ntune: {{seed: [1, 2]}}{lines}")
    return folder / "s.yaml"


@pytest.mark.parametrize("source", [*FILES, str(STUDIES / "mix.yaml")], ids=lambda s: Path(s).name)
def test_the_printed_workload_is_valid_wherever_it_is_pasted(source, capsys, tmp_path, monkeypatch):
    traffic(source, as_json=True)
    figures = json.loads(capsys.readouterr().out)
    assert figures == describe_traffic(source) and figures.keys() >= FIELDS
    assert figures["prompt_tokens"].keys() == {"mean", "p50", "p95", "p99", "max"}
    traffic(source)
    study = pasted(capsys.readouterr().out, tmp_path / "elsewhere")
    monkeypatch.chdir(study.parent)
    assert yaml.safe_load(study.read_text())["workload"] == figures["workload"]
    assert preview(load_config(study)).trials == 2


def test_a_trace_shows_its_counts_reasons_lengths_and_plots(capsys):
    traffic("log.csv")
    shown = capsys.readouterr().out
    (reason,) = describe_traffic("log.csv")["reasons"]
    assert "Used: 40 requests." in shown and f"Skipped: 1 {reason}." in shown
    assert "Prompt tokens: mean 2,050, p50 2,000, p95 3,800, p99 4,000, max 4,000" in shown
    rows = re.findall(r"(\d+)% (█+)", shown[shown.index("Prompt") : shown.index("Output")])
    assert sum(int(share) for share, _ in rows) == pytest.approx(100, abs=3)
    assert max(rows, key=lambda row: len(row[1])) == max(rows, key=lambda row: int(row[0]))


def test_a_source_gives_null_for_what_it_cannot_say():
    dataset, metrics = describe_traffic("questions.jsonl"), describe_traffic("metrics")
    assert [dataset[key] for key in ("rate", "arrival_cv", "output_tokens")] == [None] * 3
    assert [metrics[key] for key in ("rate", "arrival_cv", "sessions")] == [None] * 3
    assert dataset["workload"]["output_tokens"] == 256


def test_a_model_leaves_out_what_passes_its_context():
    with Path("log.csv").open("a") as log:
        log.write("1700000300,50000,10\n")
    assert describe_traffic("log.csv")["requests"] == 41
    found = describe_traffic("log.csv", MODEL)
    assert (found["requests"], found["skipped"], found["prompt_tokens"]["max"]) == (40, 2, 4000)


def test_a_model_of_unknown_context_is_said_to_leave_nothing_out():
    Path("model").mkdir()
    Path("model/config.json").write_text('{"model_type": "unheard-of"}')
    found = describe_traffic("log.csv", "model")
    assert found["requests"] == 40 and "context of model is not known" in found["notes"][-1]


def test_a_study_shows_each_class_and_each_benchmark_run(capsys):
    classes = describe_traffic(STUDIES / "mix.yaml")["classes"]
    assert classes["chat"]["prompt_tokens"]["p50"] == pytest.approx(600, rel=0.02)
    assert classes["summaries"]["output_tokens"]["mean"] == 200
    traffic(str(STUDIES / "long-context.yaml"))
    shown = capsys.readouterr().out
    assert re.search(r"(?s)few-passages.*always 4,096.*many-passages.*always 16,384", shown)


@pytest.mark.parametrize(("encoding", "columns"), [("ascii", 30), ("latin-1", 1), ("utf-8", 30)])
def test_any_terminal_gets_plots_that_fit_and_a_path_that_pastes(
    encoding, columns, monkeypatch, tmp_path
):
    log = Path("log.csv").rename(tmp_path / "日志 \x1b[31m: ${HOME} #1.csv")
    terminal = io.TextIOWrapper(io.BytesIO(), encoding, "backslashreplace", write_through=True)
    monkeypatch.setattr("sys.stdout", terminal)
    monkeypatch.setenv("COLUMNS", str(columns))
    traffic(log.name)
    shown = terminal.buffer.getvalue().decode(encoding)
    figures = shown[shown.index("  Used") : shown.index("\n# ")]
    assert max(map(len, figures.splitlines())) <= max(columns, 24)
    assert "\\u" not in figures and "\x1b" not in shown
    assert ("% █" if encoding == "utf-8" else "% #") in figures
    assert workload_of(pasted(shown, tmp_path / "elsewhere")).trace == str(log)


@pytest.mark.parametrize(
    "source", ["missing.csv", "logs/missing.csv", "/no/such/folder", "log", "a.b/c"]
)
def test_a_mistyped_path_is_not_taken_for_a_hub_id(source):
    with pytest.raises(InputError, match=f"{source} does not exist"):
        traffic(source)


def test_init_writes_paths_that_move_with_the_study(tmp_path, capsys, monkeypatch):
    for folder in ("work/studies", "work/data"):
        Path(folder).mkdir(parents=True)
    shutil.copy("log.csv", "work/data")
    init(Path("work/studies/s.yaml"), model=MODEL, gpu="H100", traffic="work/data/log.csv")
    remarks = capsys.readouterr().err
    assert "Used: 40 requests." in remarks and "Edit before running" not in remarks
    Path("work").rename("moved")
    monkeypatch.chdir("/")
    workload = workload_of(tmp_path / "moved/studies/s.yaml")
    assert (workload.trace, workload.capacity) == (str(tmp_path / "moved/data/log.csv"), True)


def test_init_keeps_a_path_whole_where_a_relative_one_could_mislead(tmp_path, capsys):
    Path("deep/down").mkdir(parents=True)
    Path("link").symlink_to("deep/down")
    init(Path("link/s.yaml"), model=MODEL, traffic="log.csv")
    assert workload_of("deep/down/s.yaml").trace == str(tmp_path / "log.csv")
    init(model=MODEL, traffic="log.csv")
    assert f"trace: {tmp_path}/log.csv\n" in capsys.readouterr().out


def test_init_takes_a_servers_lengths_and_never_its_credentials(capsys):
    with serving({"/metrics": PAGE}) as address:
        url = f"http://ops:hush@{address}/metrics?tenant=hush"
        init(Path("s.yaml"), source="vllm serve org/model", traffic=url)
        traffic(url)
        traffic(url, as_json=True)
    written = Path("s.yaml").read_text()
    assert address in written and "hush" not in written + "".join(capsys.readouterr())
    expected = {**describe_traffic("metrics")["workload"], "load": "capacity"}
    assert yaml.safe_load(written)["workload"] == expected
    assert workload_of("s.yaml").shared_prefix_tokens == 132


@pytest.mark.parametrize("source", ["localhost/metrics", "vllm.test/llm/metrics?tenant=hush"])
def test_an_address_with_no_scheme_or_port_is_told_from_a_path(source):
    assert is_url(source) and not is_url("./logs/metrics") and not is_url("org/metrics")


def test_init_guesses_a_ttft_that_suits_the_prompts_and_counts_each_class(capsys):
    Path("long.yaml").write_text(
        f"server: {{model: {MODEL}}}\nworkload:\n  mix:\n"
        "  - {name: a, share: 1, trace: log.csv}\n"
        "  - {name: b, share: 1, prompt_tokens: 20000, output_tokens: 9}\nslo: {ttft: 9s}\n"
    )
    for source, ttft in (("questions.jsonl", "500ms"), ("log.csv", "1s"), ("long.yaml", "5s")):
        init(model=MODEL, gpu="H100", traffic=source)
        shown = capsys.readouterr()
        assert yaml.safe_load(shown.out)["slo"] == {"ttft": ttft, "tpot": "50ms"}
    assert "Class a: Used: 40 requests." in shown.err


def test_init_copies_a_mix_and_sets_a_datasets_answers():
    init(Path("mix.yaml"), model=MODEL, gpu="H100", traffic=str(STUDIES / "mix.yaml"))
    assert workload_of("mix.yaml") == workload_of(STUDIES / "mix.yaml")
    init(Path("data.yaml"), model=MODEL, traffic="questions.jsonl", output_tokens=40)
    assert workload_of("data.yaml").output_tokens == 40


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"traffic": "log.csv"}, "Add --model"),
        ({"traffic": "log.csv", "model": MODEL, "output_tokens": 9}, "--output-tokens contradicts"),
        ({"traffic": " ", "model": MODEL}, "is empty"),
        ({"traffic": str(STUDIES / "long-context.yaml"), "model": MODEL}, "several workloads"),
    ],
)
def test_init_writes_nothing_from_traffic_that_it_cannot_use(options, cause):
    with pytest.raises(InputError, match=cause):
        init(Path("s.yaml"), **options)
    assert not Path("s.yaml").exists()
