"""Files as people save them, and the limits on what is read."""

import pytest

from optiserve.config.dump import dump_config
from optiserve.records.errors import InputError
from optiserve.study.loading import load_config
from tests.config.files import load, refusal

CLEAN = """\
# Größe
experiment:
  name: étude
server:
  model: org/model
  tensor-parallel-size: 2
  max-model-len: 8000
  enable-prefix-caching: false
  watermark: 0.001
env:
  CUDA_VISIBLE_DEVICES: "0,1"
benchmark:
  runs:
    - name: first
      prompt_tokens: 1000
      output_tokens: 16
slo:
  ttft: 500ms
  attainment: 0.99
"""


def resolved(folder, content):
    path = folder / "study.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return dump_config(load_config(path))


@pytest.mark.parametrize(
    "saved",
    [
        *(
            CLEAN.encode(codec)
            for codec in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
        ),
        CLEAN.encode().replace("öß".encode(), "öß".encode("cp1252")),
        f"```yaml\n{CLEAN}```\n",
        f"---\n{CLEAN}tune:\ntune_env:\noptimization:\nexecution: {{}}\n---\n",
        *(
            CLEAN.replace(clean, typed)
            for clean, typed in [
                ("\n", "\r\n"),
                ("\n", "\r"),
                ("  ", "\t"),
                (": ", ":\t"),
                ("  ", "\xa0\xa0"),
                ("é", "e\u0301"),
                ("8000", "8k"),
                ("8000", '"8000"'),
                ("8000", "8000.0"),
                ("8000", "${OPTISERVE_TEST_UNSET:-8000}"),
                ("1000", "1k"),
                ("0.001", "1e-3"),
                ("false", "off"),
                ("false", '"False"'),
                ("enable-prefix-caching: false", "no_enable_prefix_caching: on"),
                ("enable-prefix-caching: false", "disable-prefix-caching: true"),
                ('"0,1"', "0,1"),
                ("tensor-parallel-size", "tp"),
                ("tensor-parallel-size", "--tensor_parallel_size"),
                ("tensor-parallel-size", "tensor-parallel"),
                ("500ms", "0.5 S"),
                ("0.99", "99%"),
            ]
        ),
    ],
    ids=lambda saved: "",
)
def test_a_file_saved_another_way_is_the_same_study(tmp_path, saved):
    assert resolved(tmp_path, saved) == resolved(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("server:\n  model: org/a\n  model: org/b", 3, "repeats line 2"),
        ("server:\n  model: org/a\n\ttp: 2", 3, "indented with a tab"),
        ("env: {CUDA_VISIBLE_DEVICES: 0,1}", 1, 'Quote it: "0,1"'),
        ("tune:\n  max-num-batched-tokens: [8,192, 16,384]", 2, "8,192 may be one number or two"),
        ("tune:\n  max-num-batched-tokens: [1,024]", 2, "thousands separator"),
        ("server:\n  model: org/a\n  gpu-memory-utilization: 0,9", 3, "not a number"),
        ("server:\n  model: ${OPTISERVE_TEST_UNSET}", 2, "OPTISERVE_TEST_UNSET is not set"),
        ("env:\n  A: !!python/object/apply:os.getcwd ''", 2, "has no meaning here"),
        ("env:\n  A: b: c", 2, "not valid YAML"),
        ("env: {}\n---\nenv: {}", 3, "second document"),
        ("parameters:\n  max_num_seqs: {}", 1, "init --from"),
        ("env: " + "[" * 5000, 1, "nested over 32 deep"),
        ("env: &loop {A: *loop}", 1, "aliases nest"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_ambiguous_file_is_refused_with_its_line(tmp_path, text, line, words):
    message = refusal(tmp_path, text)
    assert message.startswith(f"chat.yaml:{line}: ")
    assert words in message


def test_an_alias_bomb_and_an_oversized_file_are_refused(tmp_path):
    levels = [f"l{n}: &l{n} [{', '.join([f'*l{n - 1}'] * 9)}]" for n in range(1, 12)]
    assert "aliases expanded" in refusal(tmp_path, "\n".join(["l0: &l0 x", *levels]))
    assert "1,000,000 bytes" in refusal(tmp_path, "# " + "x" * 1_000_000)


def test_legacy_bytes_outside_a_comment_are_not_guessed_at(tmp_path):
    with pytest.raises(InputError, match=r":3: is not UTF-8"):
        resolved(tmp_path, CLEAN.encode("cp1252"))


def test_a_variable_stays_text_whatever_it_holds(tmp_path, monkeypatch):
    monkeypatch.setenv("NOTE", "a: [b\nserver: {model: evil}")
    config = load(tmp_path, "env:\n  A: ${NOTE}\n  B: $${NOTE}\n  C: 010\n  D: 1:30\n  E: 1e-3")
    assert list(config.env.values()) == [
        "a: [b\nserver: {model: evil}",
        "${NOTE}",
        "010",
        "1:30",
        "1e-3",
    ]


def test_anchors_merge_and_the_entrys_own_keys_win(tmp_path):
    config = load(tmp_path, "tune:\n  a: &r {min: 1, max: 4, step: 1}\n  b: {<<: *r, max: 2}")
    assert (config.tune["a"].size, config.tune["b"].size) == (4, 2)


def test_paths_count_from_home_or_from_the_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "模型 a").mkdir()
    (tmp_path / "p.jsonl").touch()
    config = load(
        tmp_path,
        """
        experiment: {output_dir: ~/out}
        server: {model: 模型 a, lora-modules: [sql=~/sql]}
        workload: {dataset: p.jsonl}
        """,
    )
    assert config.model == str(tmp_path / "模型 a")
    assert config.experiment.output_dir == tmp_path / "out"
    assert config.server["lora-modules"] == [f"sql={tmp_path}/sql"]
    assert config.benchmark.runs[0].workload.dataset == str(tmp_path / "p.jsonl")
