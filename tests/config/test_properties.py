import copy
from decimal import Decimal

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from optiserve.config.commented import commented_study
from optiserve.config.dimension import Dimension
from optiserve.config.dump import dump_config, load_stored
from optiserve.flags.rendering import render_flags
from optiserve.formats.detect import import_text
from optiserve.records.errors import InputError
from optiserve.study.loading import load_config, parse_config
from tests.config.files import HELP, parser, study
from tests.config.test_vllm_optimizer import EVERY_KEY


def seeded(examples):
    return settings(max_examples=examples, derandomize=True, deadline=None, database=None)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("properties")


texts = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"), max_size=8)
texts |= st.sampled_from(["010", "1e3", "on", "null", "${A}", "$${", "-x", "a: b", "#", ":\xa0"])
scalars = st.none() | st.booleans() | st.integers(-9, 10**6) | st.floats(-9, 9) | texts
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner),
    max_leaves=4,
)


@seeded(100)
@given(st.integers(-999, 999), st.integers(1, 99), st.integers(0, 30), st.integers(0, 4))
def test_every_point_of_a_range_is_its_exact_decimal(low, step, steps, places):
    exact = [Decimal(low + index * step).scaleb(-places) for index in range(steps + 1)]
    gap = float(Decimal(step).scaleb(-places))
    dimension = Dimension(min=float(exact[0]), max=float(exact[-1]), step=gap)
    found = [dimension.value(index) for index in range(dimension.size)]
    assert [Decimal(str(value)) for value in found] == exact
    assert [dimension.index(value) for value in found] == list(range(steps + 1))


@seeded(150)
@given(
    st.fixed_dictionaries(
        {},
        optional={
            "enable-prefix-caching": st.booleans(),
            "disable-log-stats": st.booleans(),
            "max-num-seqs": st.integers(-5, 10**6),
            "watermark": st.floats(allow_nan=False, allow_infinity=False),
            "response-role": texts.filter(lambda text: text != "--"),
            "served-model-name": st.lists(texts.map("m{}".format), min_size=1, max_size=3),
            "middleware": st.lists(texts.map("-{}m".format), min_size=1, max_size=3),
            "allowed-origins": st.lists(texts, min_size=1, max_size=2),
            "speculative-config": st.dictionaries(texts, values, max_size=2),
        },
    )
)
def test_a_parser_reads_back_the_settings_that_were_rendered(chosen):
    untouched = vars(parser().parse_args([]))
    parsed = vars(parser().parse_args(render_flags(chosen, HELP)))
    assert parsed == untouched | {name.replace("-", "_"): value for name, value in chosen.items()}


@seeded(80)
@given(
    st.dictionaries(st.sampled_from("abc"), values),
    st.lists(scalars, min_size=1, max_size=4),
    texts,
)
def test_a_stored_study_loads_back_as_itself(folder, field, choices, text):
    config = study(
        server={"hf-overrides": field, "response-role": text},
        tune={
            "flag": choices,
            "other": {"min": 0.1, "max": 1, "step": 0.3, "when": {"flag": choices[:1]}},
        },
        env={"NOTE": text},
        optimization={"maximize": "goodput"},
        quality={"prompts": [text]},
    )
    path = folder / "study.yaml"
    path.write_text(dump_config(config), "utf-8")
    assert load_stored(path) == config.model_copy(update={"notices": ()})


@seeded(80)
@given(texts, values)
def test_text_in_a_commented_study_stays_text(text, value):
    data = {"server": {"model": text, "flag": value}}
    assert yaml.safe_load(commented_study(data, {"server.flag": text}, [text])) == data


def places(data, path=()):
    yield path
    if isinstance(data, dict | list):
        for key, item in data.items() if isinstance(data, dict) else enumerate(data):
            yield from places(item, (*path, key))


def replaced(data, path, value):
    parent = data = copy.deepcopy(data)
    for key in path[:-1]:
        parent = parent[key]
    parent[path[-1]] = value
    return data


FULL = yaml.safe_load(EVERY_KEY) | {
    "server": {"model": "org/model", "tp": 1, "lora-modules": ["a=/a"], "sc.method": "ngram"},
    "slo": {"ttft": "1s", "attainment": 0.9},
    "engine": {"kind": "vllm"},
    "quality": {"prompts": ["a"], "command": ["a"]},
}
FULL["benchmark"]["runs"].append(
    {"name": "b", "prompt_tokens": 8, "output_tokens": 8, "adapters": ["a"], "load": {"rate": 1}}
)
FULL["tune"]["pp"] = {"values": [1, 2], "log": True, "when": {"attention-backend": ["FLASH_ATTN"]}}
FULL["optimization"] |= {"warm_start": [], "mode": "auto", "calibration": {"max_concurrency": 4}}
ODD = st.sampled_from(
    [float("inf"), float("nan"), 10**400, 1e308, "1e999", "x" * 300, "~nobody/x", ""]
)


@seeded(300)
@given(st.sampled_from(list(places(FULL))[1:]), values | ODD)
def test_any_value_anywhere_gives_a_study_or_a_message(path, value):
    try:
        config = parse_config(replaced(FULL, path, value))
    except InputError as error:
        assert str(error).startswith("study: ")
    else:
        assert (
            config.experiment.output_dir
            in (config.experiment.output_dir / config.experiment.name).parents
        )
        assert yaml.safe_load(dump_config(config))["server"]["model"] == config.model.replace(
            "${", "$${"
        )


@seeded(80)
@given(
    st.integers(0, len(EVERY_KEY)),
    st.integers(0, 9),
    st.binary(max_size=3)
    | st.sampled_from([b"\t", b"&a ", b"*a", b"!!int ", b"? ", b"\\U99999999"]),
)
def test_a_damaged_file_gives_a_study_or_a_message(folder, at, cut, noise):
    text = EVERY_KEY.replace("config: conf/vllm.yaml", "model: org/model").encode()
    path = folder / "damaged.yaml"
    path.write_bytes(text[:at] + noise + text[at + cut :])
    try:
        assert load_config(path).benchmark.runs
    except InputError as error:
        assert str(error).startswith(str(path))


SOURCES = [
    {
        "handler": {"model_path": "m", "vllm_engine_config": {"tp": 1}, "adapters": {"a": "b"}},
        "deviceIds": [0],
    },
    {
        "kind": "ModelDeployment",
        "metadata": {"name": "a"},
        "spec": {
            "model": {"catalog": {"name": "m"}},
            "resources": {"limits": {"gpu": 1}},
            "env": [{"name": "A"}],
        },
    },
    {
        "study": {"database_url": "postgresql://db"},
        "optimization": {
            "approach": "multi_objective",
            "objectives": [{"metric": "request_latency"}],
            "preset": None,
        },
        "benchmark": {"model": "m", "dataset": "d.csv"},
        "parameters": {"a": {"min": 0.1, "max": 0.9}, "b": {"options": [1]}},
        "baseline": {"parameters": {"a": 1}},
        "constraints": ["a - 1"],
    },
]


@seeded(200)
@given(
    st.sampled_from([(data, path) for data in SOURCES for path in list(places(data))[1:]]),
    values | ODD,
)
def test_any_value_in_another_tools_file_gives_a_study_or_a_message(folder, place, value):
    try:
        assert import_text(yaml.safe_dump(replaced(*place, value)), "source", folder).kind
    except InputError as error:
        assert str(error).startswith("source")
