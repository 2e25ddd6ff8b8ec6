"""A load's texts exist before it starts, in a size that does not follow its prompts' lengths."""

import json
import pickle

from optiserve.config.benchmark import BenchmarkRun, Generators
from optiserve.load.guidellm.workload.bodies import Bodies
from optiserve.load.registry import GENERATORS
from optiserve.records.load import Target, Tokenizer
from optiserve.records.traffic import Load, Session, Turn
from tests.load.driver import workload


def as_a_sender_gets_them(tokens, seed=1):
    context = Generators(GENERATORS, "guidellm")
    run = BenchmarkRun.model_validate({"name": "test", **workload()}, context=context)
    load = Load((Session(0, (Turn(tokens, 2),)),) * 100, 100, seed, streams=1)
    target = Target("http://127.0.0.1:0", "served", Tokenizer("/no/such/tokenizer"))
    return pickle.dumps(Bodies(load, run, target, {n: f" word{n}" for n in range(1000, 3000)}))


def prompt_of(pickled, index):
    return json.loads(next(pickle.loads(pickled).of(index)))["prompt"]


def test_a_sender_cuts_a_prompt_of_any_length_from_what_it_was_given():
    short, long = as_a_sender_gets_them(10), as_a_sender_gets_them(300_000)
    assert len(long) < len(short) + 1000
    assert len(prompt_of(long, 7)) == 300_000
    assert prompt_of(long, 7)[:10] == prompt_of(short, 7)


def test_each_prompt_and_each_seed_has_its_own_text():
    first, second = as_a_sender_gets_them(8), as_a_sender_gets_them(8, seed=2)
    prompts = {tuple(prompt_of(each, index)) for each in (first, second) for index in range(20)}
    assert len(prompts) == 40
