"""The requests of a job, which GuideLLM's own data pipeline makes in advance where it can.

Left to itself, GuideLLM makes thousands of spare prompts in another process while it measures.
"""

import functools
import random
from collections.abc import Iterator
from typing import Any

from datasets import Dataset
from guidellm.data import DatasetDeserializerFactory, FinalizerRegistry, PreprocessorRegistry
from guidellm.data.loaders.torch import DatasetsIterator

from optiserve.load.guidellm.job import Job
from optiserve.load.guidellm.tokenizer import load_tokenizer
from optiserve.records.errors import InputError
from optiserve.traffic.laps import lap_tag


class Prompts:
    """Gives each load level of a job its own conversations, none of which an earlier one sent."""

    def __init__(self, job: Job, spec: Any) -> None:
        self._job = job
        self._is_synthetic = all(data.kind == "synthetic_text" for data in spec.data)
        self.tokens_due: dict[str, int] = {}
        """For each request made so far, by id, the reply length that it forces on the server."""
        try:
            self._rows = DatasetsIterator(
                datasets=self._datasets(spec),
                data_samples=0,
                preprocessors=[
                    PreprocessorRegistry.create(step)
                    for step in (spec.data_column_mapper, *spec.data_preprocessors)
                ],
                finalizer=FinalizerRegistry.create(spec.data_finalizer),
            )
        except (InputError, ConnectionError, TimeoutError, MemoryError):
            raise
        except Exception as error:
            raise InputError(
                f"GuideLLM cannot load the data of the run {job.run.name!r}: {error}\n"
                "Check its `data`, and that the worker can read any file that it names."
            ) from None

    def for_level(self, level: int) -> Iterator[Any]:
        job = self._job
        # Synthetic text differs from level to level.
        tag = "" if self._is_synthetic else lap_tag(job.seed, level, job.target.cache_is_reset)
        is_completion = "completions" in job.run.request_format
        for conversation in self._rows.generator(epoch=level):
            for name, node in conversation.nodes.items():
                request = node.request
                if tag and name in conversation.root_node_ids:
                    _put_in_front(tag, request.columns)
                is_forced = is_completion and request.turn_type == "standard"
                if is_forced and request.output_metrics.text_tokens:
                    self.tokens_due[request.request_id] = request.output_metrics.text_tokens
            yield conversation

    def _datasets(self, spec: Any) -> list[Any]:
        job = self._job
        tokenizer = functools.partial(load_tokenizer, job.target.tokenizer)
        # Levels add their number to the seed, so the seeds of two repeats must lie far apart.
        seeds = random.Random(job.seed)
        datasets = []
        for data in spec.data:
            seed = seeds.getrandbits(32)
            dataset = DatasetDeserializerFactory.deserialize(data, tokenizer, seed)
            if isinstance(dataset, Dataset) and spec.profile.kind != "replay":
                dataset = dataset.shuffle(seed=seed, keep_in_memory=True)
            datasets.append(dataset)
        return datasets


def _put_in_front(tag: str, columns: dict[str, list[Any]]) -> None:
    for name in ("prefix_column", "text_column"):
        if (texts := columns.get(name)) and isinstance(texts[0], str):
            columns[name] = [tag + texts[0], *texts[1:]]
            return
