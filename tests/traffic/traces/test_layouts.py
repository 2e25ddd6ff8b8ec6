"""Published traces, gateways' logs and spreadsheets all give the same requests."""

import csv
import gzip
import io
import json

import pyarrow as pa
import pytest
from pyarrow import parquet

from optiserve.traffic.traces.source import TraceSource, is_trace
from tests.traffic.traces.reading import (
    EPOCH,
    ROWS,
    assert_holds_the_rows,
    iso,
    lines,
    one_lap,
    refusal,
    source_of,
    table,
)


def each(make):
    return [make(*row) for row in ROWS]


def as_csv(records):
    text = io.StringIO()
    writer = csv.DictWriter(text, records[0])
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


def as_parquet(columns):
    file = io.BytesIO()
    parquet.write_table(columns, file, row_group_size=3)
    return file.getvalue()


def usage(prompt, output):
    return {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}


def span(seconds, **counts):
    return {
        "name": "chat",
        "startTimeUnixNano": str((EPOCH + seconds) * 10**9),
        "endTimeUnixNano": str((EPOCH + 2 * seconds) * 10**9),
        "attributes": [
            {"key": "gen_ai.request.max_tokens", "value": {"intValue": "4096"}},
            *(
                {"key": f"gen_ai.usage.{key}", "value": {"intValue": str(count)}}
                for key, count in counts.items()
            ),
        ],
    }


def export(*spans):
    return {"resourceSpans": [{"resource": {}, "scopeSpans": [{"spans": list(spans)}]}]}


def message(prompt, output):
    return json.dumps({"level": "info", "usage": usage(prompt, output)})


PLAIN = table(ROWS)
OPENAI = each(lambda t, p, o: {"id": "a", "created": EPOCH + t, "usage": usage(p, o)})
LITELLM = each(
    lambda t, p, o: {
        "request_id": f"r{t}",
        **usage(p, o),
        "endTime": iso(t + t // 2),
        "completionStartTime": iso(t + t // 3),
        "startTime": iso(t),
        "metadata": json.dumps({"max_input_tokens": 8192, "usage_object": usage(p, o)}),
    }
)
PUBLISHED = {
    "Azure trace": table(
        each(lambda t, p, o: (f"2023-11-16 18:15:{t:02}.6805900", p, o)),
        "TIMESTAMP,ContextTokens,GeneratedTokens",
    ),
    "BurstGPT trace": table(
        each(lambda t, p, o: (t + 5, "GPT-4", p, o, p + o, "API log")),
        "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type",
    ),
    "Mooncake trace": lines(
        each(
            lambda t, p, o: (
                {"timestamp": t * 1000, "input_length": p, "output_length": o, "hash_ids": [t]}
            )
        )
    ),
    "Bailian trace": lines(
        each(
            lambda t, p, o: (
                {"chat_id": t, "parent_chat_id": -1, "timestamp": t + 0.25}
                | {"input_length": p, "output_length": o, "type": "text", "hash_ids": [t]}
            )
        )
    ),
}
LOGS = {
    "plain": PLAIN,
    "other names": table(ROWS, "Arrival time (s),Tokens In,Tokens Out"),
    "unsorted": table(ROWS[::-1]),
    "gzip": gzip.compress(PLAIN.encode(), mtime=0),
    "tabs in UTF-16": table(ROWS, separator="\t").encode("utf-16"),
    "mark and CRLF": PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
    "title and empty rows": f"Requests in May,,\n,,\n{PLAIN},,\n\n",
    "English spreadsheet": table(each(lambda t, p, o: (t, f'"{p:,}"', f'"{o:,}"'))),
    "German spreadsheet": table(
        each(lambda t, p, o: (f"{t},5", f"{p:,}".replace(",", "."), o)), separator=";"
    ),
    "French spreadsheet": table(
        each(lambda t, p, o: (t, f"{p:,}".replace(",", "\xa0"), o, "été")),
        "time,input_tokens,output_tokens,modèle",
        ";",
    ).encode("cp1252"),
    "pandas floats": table(each(lambda t, p, o: (t, float(p), float(o)))),
    "text with line breaks": table(
        each(lambda t, p, o: ('"a,\n""b"""', t, p, o)), "prompt,ts,isl,osl"
    ),
    "OpenAI lines": lines(OPENAI),
    "OpenAI array": json.dumps(OPENAI, indent=2),
    "OpenAI list": json.dumps({"object": "list", "data": OPENAI}),
    "OpenAI batch": lines({"response": {"status_code": 200, "body": body}} for body in OPENAI),
    "Anthropic's cached tokens": lines(
        each(
            lambda t, p, o: {
                "timestamp": iso(t),
                "usage": {"input_tokens": 9, "cache_read_input_tokens": p - 9, "output_tokens": o},
            }
        )
    ),
    "Gemini's thoughts": lines(
        each(
            lambda t, p, o: {
                "createTime": iso(t),
                "usageMetadata": {
                    "promptTokenCount": p,
                    "candidatesTokenCount": 2,
                    "thoughtsTokenCount": o - 2,
                },
            }
        )
    ),
    "a last comma": lines(OPENAI).replace("}\n", ", }\n"),
    "LiteLLM lines": lines(LITELLM),
    "LiteLLM table": as_csv(LITELLM),
    "Langfuse": lines(
        each(
            lambda t, p, o: {
                "createdAt": iso(59),
                "startTime": iso(t),
                "input": json.dumps({"start_time": iso(1)}),
                "costDetails": {"input": 1, "output": 2},
                "usageDetails": {"input": p, "output": o},
            }
        )
    ),
    "Langfuse table": as_csv(
        each(lambda t, p, o: {"startTime": iso(t), "usage": json.dumps({"input": p, "output": o})})
    ),
    "OpenTelemetry console": "\n".join(
        json.dumps(
            {
                "start_time": iso(t),
                "attributes": {"gen_ai.usage.input_tokens": p, "gen_ai.usage.output_tokens": o},
            },
            indent=4,
        )
        for t, p, o in ROWS
    ),
    "OTLP": lines(each(lambda t, p, o: export(span(t, input_tokens=p, output_tokens=o)))),
    "Bedrock": lines(
        each(
            lambda t, p, o: {
                "timestamp": iso(t),
                "input": {"inputTokenCount": p},
                "output": {"outputTokenCount": o},
            }
        )
    ),
    "CloudWatch events": json.dumps(
        {
            "events": each(
                lambda t, p, o: {"timestamp": (EPOCH + t) * 1000, "message": message(p, o)}
            )
        }
    ),
    "CloudWatch query": json.dumps(
        {
            "results": each(
                lambda t, p, o: [
                    {"field": "@timestamp", "value": iso(t)},
                    {"field": "@message", "value": message(p, o)},
                ]
            )
        }
    ),
    "CloudWatch table": as_csv(
        each(lambda t, p, o: {"@timestamp": iso(t), "@message": message(p, o)})
    ),
    "CloudWatch export": "".join(each(lambda t, p, o: f"{iso(t)} {message(p, o)}\n")),
    "Parquet structs": as_parquet(pa.Table.from_pylist(OPENAI)),
    "Parquet timestamps and maps": as_parquet(
        pa.table(
            {
                "time": pa.array(each(lambda t, p, o: EPOCH + t), pa.timestamp("s", "UTC")),
                "usage": pa.array(
                    each(lambda t, p, o: usage(p, o)), pa.map_(pa.string(), pa.int32())
                ),
            }
        )
    ),
}


@pytest.mark.parametrize("name", [*PUBLISHED, *LOGS])
def test_every_layout_gives_the_same_requests(tmp_path, name):
    source = source_of(tmp_path, (PUBLISHED | LOGS)[name])
    assert_holds_the_rows(source)
    assert source.profile.kind == (name if name in PUBLISHED else "request log")
    assert is_trace(tmp_path / "log")


def test_spans_that_call_no_model_are_counted_however_many(tmp_path):
    calls = each(lambda t, p, o: span(t, input_tokens=p, output_tokens=o))
    source = source_of(tmp_path, lines([export(*[span(1)] * 500), export(*calls)]))
    assert_holds_the_rows(source, skipped=500)


def test_the_columns_that_were_chosen_are_named(tmp_path):
    assert source_of(tmp_path, lines(OPENAI)).profile.notes[0] == (
        "Times come from `created`, prompts from `usage.prompt_tokens` "
        "and answers from `usage.completion_tokens`."
    )


def test_a_missing_column_is_named(tmp_path):
    said = refusal(tmp_path, table(ROWS, "timestamp,prompt_tokens,max_tokens"))
    assert "no column holds the answer's length" in said
    assert "`max_tokens`" in said
    assert is_trace(tmp_path / "log")


def test_a_usage_report_is_not_taken_for_requests(tmp_path):
    header = "start_time,input_tokens,output_tokens,num_model_requests"
    assert_holds_the_rows(source_of(tmp_path, table([(*row, 1) for row in ROWS], header)))
    said = refusal(tmp_path, table([(*row, 12) for row in ROWS], header))
    assert "sum up several requests, as `num_model_requests` says" in said


def test_a_dataset_with_times_is_no_trace(tmp_path):
    path = tmp_path / "prompts.jsonl"
    path.write_text(lines([{"prompt": "Hello", "timestamp": 1, "output_tokens": 20}]))
    assert not is_trace(path)


def test_a_folder_of_agent_sessions_keeps_pauses_and_subagents(tmp_path):
    def request(t, blocks, **keys):
        return {"t": t, "in": 64 * len(blocks), "out": 50, "hash_ids": blocks, **keys}

    subagent = {"type": "subagent", "t": 20, "requests": [request(2, [7], api_time=1)]}
    requests = [request(0, [1], api_time=4), request(10, [1, 2], api_time=3), subagent]
    session = {"block_size": 64, "hash_id_scope": "local", "requests": requests}
    for name in "ab":
        (tmp_path / f"{name}.json").write_text(json.dumps(session))
    (tmp_path / "index.json").write_text('{"version": 1}')

    source = TraceSource(tmp_path)

    profile = source.profile
    assert is_trace(tmp_path)
    assert (profile.kind, profile.sessions, profile.rate) == ("agent sessions", 2, None)
    assert profile.skipped == {"are JSON, but no agent session": 1}
    assert profile.prefix_reuse == 0.25
    assert [[turn.pause for turn in s.turns] for s in one_lap(source)] == [[0, 6, 9]] * 2


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "wrapped",
    [
        lambda rows: {f"id-{index}": row for index, row in enumerate(rows)},
        lambda rows: {"version": 1, "log": dict(enumerate(rows))},
        lambda rows: {"took": 3, "hits": {"total": 4, "hits": [{"_source": row} for row in rows]}},
    ],
)
def test_requests_may_stand_under_their_ids_or_deep_in_a_reply(tmp_path, wrapped, indent):
    rows = [{"time": iso(t), "prompt_tokens": p, "output_tokens": o} for t, p, o in ROWS]
    assert_holds_the_rows(source_of(tmp_path, json.dumps(wrapped(rows), indent=indent)))
    assert is_trace(tmp_path / "log")


def test_an_answer_is_the_total_less_the_prompt_if_no_column_holds_it(tmp_path):
    rows = [*((t, p, p + o) for t, p, o in ROWS), (5, 70, 70), (5, 70, 60), (5, 70, "")]
    source = source_of(tmp_path, table(rows, "logging_time,prompt_tokens,total_tokens"))
    assert_holds_the_rows(source, skipped=3)
    assert "`total_tokens` less the prompt" in source.profile.notes[0]


@pytest.mark.parametrize(
    ("ids", "sizes"),
    [
        (pa.array([b"\xff" * 16, None, b"\xff" * 16, b"\xfe" * 16]), [2, 1, 1]),
        (pa.array([b"\xff" * 16, None, b"\xff" * 16, b"\xfe" * 16], pa.uuid()), [2, 1, 1]),
        (pa.array(["\\N", "\\N", "undefined", "undefined"]), [1, 1, 1, 1]),
    ],
)
def test_a_databases_session_ids_may_be_bytes_or_a_word_for_none(tmp_path, ids, sizes):
    names = ["timestamp", "prompt_tokens", "output_tokens", "session_id"]
    parquet.write_table(pa.table([*map(list, zip(*ROWS, strict=True)), ids], names), tmp_path / "a")
    assert [len(each.turns) for each in one_lap(TraceSource(tmp_path / "a"))] == sizes
