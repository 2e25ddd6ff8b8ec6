"""The prompts of `workload.dataset`, read alike for both load generators."""

import csv
import functools
import json
import random
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from optiserve.config.text import decode
from optiserve.records.errors import InputError
from optiserve.traffic.laps import lap_tag

_PROMPT_COLUMNS = ("prompt", "text", "instruction", "question", "input")
_CHAT_COLUMNS = ("messages", "conversations")
_PREFIX_COLUMNS = ("system_prompt", "system", "prefix")
_LENGTH_COLUMNS = ("output_tokens", "output_tokens_count", "max_tokens")
_ANSWERERS = ("assistant", "gpt")
_LONGEST_CSV_FIELD = 2**30
_MOST_HUB_ROWS = 50_000


@dataclass(frozen=True)
class Prompt:
    text: str
    output_tokens: int


def draw_prompts(
    dataset: str, output_tokens: int | None, count: int, seed: int, cache_is_reset: bool
) -> list[Prompt]:
    """`count` rows in an order that `seed` fixes. `output_tokens` overrides the rows' own.

    A short dataset is gone through again, with a tag in front so that no prompt comes twice.
    """
    known = _prompts(dataset, output_tokens)
    rows = random.Random(seed).sample(known, min(count, len(known)))
    drawn = []
    for index in range(count):
        lap, place = divmod(index, len(rows))
        tag = lap_tag(seed, lap, cache_is_reset)
        drawn.append(Prompt(tag + rows[place].text, rows[place].output_tokens))
    return drawn


def is_on_hub(dataset: str) -> bool:
    """Return whether the `datasets` library must load it: a Hub id, or a folder like one."""
    return not Path(dataset).is_absolute() or Path(dataset).is_dir()


@functools.cache
def _prompts(dataset: str, output_tokens: int | None) -> list[Prompt]:
    """Read once, since a large file takes longer to parse than a repeat to run."""
    rows = _hub_rows(dataset) if is_on_hub(dataset) else _read_rows(Path(dataset))
    found = (
        _prompt(row, output_tokens, f"{dataset}, row {number}")
        for number, row in enumerate(rows, 1)
    )
    # Public datasets have blank rows, and repeated ones, which would be served from the cache.
    prompts = list({prompt.text: prompt for prompt in found if prompt}.values())
    if not prompts:
        raise InputError(
            f"The dataset {dataset} holds no prompts.\n"
            f"Put the text under one of: {', '.join(_PROMPT_COLUMNS + _CHAT_COLUMNS)}."
        )
    return prompts


def _hub_rows(dataset: str) -> list[Any]:
    import datasets

    try:
        splits = datasets.load_dataset(dataset)
    except Exception as error:
        raise InputError(
            f"Cannot load the dataset {dataset}: {' '.join(str(error).split())}\n"
            "Check its id and HF_TOKEN, or save its prompts to a file and name that."
        ) from None
    split = splits["train"] if "train" in splits else next(iter(splits.values()))
    return list(split.take(min(len(split), _MOST_HUB_ROWS)))


def _read_rows(path: Path) -> list[Any]:
    try:
        if path.suffix.lower() == ".parquet":
            import pandas as pd

            return list(json.loads(pd.read_parquet(path).to_json(orient="records")))
        text, is_certain = decode(path.read_bytes())
        if not is_certain:
            raise ValueError("it is not UTF-8 or UTF-16 text")
        return _parse(text, path.suffix.lower())
    except (OSError, ValueError, csv.Error) as error:
        raise InputError(
            f"Cannot read the dataset {path}: {error}.\n"
            "Give a .jsonl, .json, .csv, .txt or .parquet file that every worker can read."
        ) from None


def _parse(text: str, suffix: str) -> list[Any]:
    # Not splitlines(), which also breaks at characters that JSON allows inside a string.
    lines = text.split("\n")
    if suffix == ".csv":
        csv.field_size_limit(_LONGEST_CSV_FIELD)
        return list(csv.DictReader(line + "\n" for line in lines))
    if suffix in (".txt", ".text"):
        return [line.rstrip("\r") for line in lines if line.strip()]
    if text.lstrip().startswith("["):
        return list(json.loads(text))
    rows = []
    for number, line in enumerate(lines, 1):
        try:
            rows += [json.loads(line)] if line.strip() else []
        except json.JSONDecodeError as error:
            raise ValueError(f"line {number} is not JSON ({error.msg})") from None
    return rows


def _prompt(row: Any, output_tokens: int | None, where: str) -> Prompt | None:
    columns = row if isinstance(row, dict) else {"prompt": row}
    columns = {str(name).strip().lower(): value for name, value in columns.items()}
    text = _first(columns, _PROMPT_COLUMNS) or _opening(_first(columns, _CHAT_COLUMNS))
    if not isinstance(text, str) or not text.strip():
        return None
    if prefix := _first(columns, _PREFIX_COLUMNS):
        text = f"{prefix}\n{text}"
    length = str(output_tokens or _first(columns, _LENGTH_COLUMNS)).strip().removesuffix(".0")
    if not length.isdecimal() or int(length) < 1:
        raise InputError(
            f"{where} does not say how many tokens to generate.\n"
            "Set workload.output_tokens, or give each row a positive `output_tokens`."
        )
    return Prompt(text, int(length))


def _first(columns: dict[str, Any], names: tuple[str, ...]) -> Any:
    return next((columns[name] for name in names if columns.get(name)), None)


def _opening(messages: Any) -> str | None:
    """Return a conversation up to its first answer, in OpenAI's form or in ShareGPT's."""
    if not isinstance(messages, list):
        return None
    said: list[str] = []
    for message in messages:
        if not isinstance(message, dict):
            return None
        if said and _first(message, ("role", "from")) in _ANSWERERS:
            break
        content = _first(message, ("content", "value"))
        parts = content if isinstance(content, list) else [{"text": content}]
        said += [str(p["text"]) for p in parts if isinstance(p, dict) and p.get("text")]
    return "\n".join(said)


if __name__ == "__main__":
    # Saves a Hub dataset as a file, for a worker whose own environment lacks the user's token.
    try:
        saved = (json.dumps(row, default=str) + "\n" for row in _hub_rows(sys.argv[1]))
        Path(sys.argv[2]).write_text("".join(saved))
    except InputError as refusal:
        sys.exit(str(refusal))
