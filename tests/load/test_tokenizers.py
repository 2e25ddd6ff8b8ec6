"""A tokenizer that the load generator cannot load is found out before any launch."""

import base64
import json

import pytest

from optiserve.records.candidate import Candidate
from optiserve.records.errors import InputError
from optiserve.records.load import Tokenizer
from tests.engines.vllm.rig import rig, study_of
from tests.load.driver import serve, statuses, workload


def without_tokenizer(folder):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()
    return folder


def write_tekken(folder):
    """A token for each byte, in the older form that does not name its special tokens."""
    vocabulary = [
        {"rank": byte, "token_bytes": base64.b64encode(bytes([byte])).decode()}
        for byte in range(256)
    ]
    config = {"pattern": r"\s+|\S+", "default_vocab_size": 266, "default_num_special_tokens": 10}
    (folder / "tekken.json").write_text(json.dumps({"config": config, "vocab": vocabulary}))


def lengths_sent(driver, standin):
    with serve(standin) as url:
        (level,) = driver.run(url, workload(), tokenizer=str(standin.model)).levels
    assert statuses(level) == {"ok": 8}
    return {len(request["prompt"]) for request in standin.requests()}


def test_a_mistral_folder_with_only_tekken_is_measured(guidellm, standin):
    write_tekken(without_tokenizer(standin.model))
    (standin.model / "config.json").rename(standin.model / "params.json")
    assert lengths_sent(guidellm, standin) == {64}


def test_a_sound_vocabulary_serves_whatever_its_class(guidellm, standin):
    (standin.model / "tokenizer_config.json").write_text("{ not JSON")
    assert lengths_sent(guidellm, standin) == {64}


@pytest.mark.parametrize("family", ["llama", "qwen2"], ids=["an error", "an empty vocabulary"])
def test_guidellm_refuses_a_folder_with_no_vocabulary(guidellm, standin, family):
    (without_tokenizer(standin.model) / "config.json").write_text(f'{{"model_type": "{family}"}}')
    with pytest.raises(InputError, match=r"cannot load the tokenizer .*\nSet server.tokenizer"):
        guidellm.generator.check(Tokenizer(str(standin.model)))


@pytest.mark.parametrize("engine", ["vllm", pytest.param("guidellm", marks=pytest.mark.slow)])
def test_a_broken_tokenizer_is_refused_before_any_launch(standin, engine):
    (standin.model / "tokenizer.json").write_text("version https://git-lfs.github.com/spec/v1\n")
    with (
        rig(study_of(standin, benchmark={"engine": engine})) as made,
        pytest.raises(InputError, match=r"Set server\.tokenizer"),
    ):
        made.engine.prepare()
    assert standin.launches() == []


def test_a_tuned_tokenizer_is_refused_before_its_own_launch(standin, tmp_path):
    tune = {"tokenizer": {"values": [str(standin.model), str(tmp_path)]}}
    with rig(study_of(standin, tune=tune)) as made, pytest.raises(InputError, match="tokenizer"):
        made.launch(Candidate({"tokenizer": str(tmp_path)}))
    assert standin.launches() == []


def test_vllm_bench_is_tried_once_and_only_in_doubt(bench, standin):
    bench.generator.check(Tokenizer(bench.model))
    assert standin.events("bench") == []

    write_tekken(without_tokenizer(standin.model))
    for _ in range(2):
        bench.generator.check(Tokenizer.of(bench.model, {"tokenizer-mode": "mistral"}))
    (tried,) = standin.events("bench")
    assert "--tokenizer-mode mistral" in " ".join(tried["argv"])
