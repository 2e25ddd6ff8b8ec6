"""The spellings and units of a trace's times, and clocks that are too coarse."""

import numpy as np
import pytest

from tests.traffic.traces.reading import (
    EPOCH,
    ROWS,
    assert_holds_the_rows,
    one_lap,
    refusal,
    source_of,
    table,
    turns_of,
)


def timed(times, name="timestamp"):
    rows = [(f'"{time}"', 10 + index, 5) for index, time in enumerate(times)]
    return table(rows, f"{name},prompt_tokens,output_tokens")


@pytest.mark.parametrize(
    ("name", "spell"),
    [
        *(("timestamp", lambda t, k=k: (EPOCH + t) * 1000**k) for k in range(4)),
        ("time_ms", lambda t: t * 1000),
        ("Time (µs)", lambda t: t * 10**6),
        ("offset_minutes", lambda t: t / 60),
        ("timestamps", lambda t: (EPOCH + t) * 1000),
        ("date", lambda t: 45_418.25 + t / 86_400),
        *(
            ("time", form.format)
            for form in (
                "2024-05-06T10:00:{:02}.250+02:00",
                "2024-05-06 10:00:{:02},250",
                "2024/05/06 10:00:{:02} UTC",
                "5/6/2024 1:00:{:02} PM",
                "06.05.2024 10:00:{:02}",
                "Mon May  6 10:00:{:02} 2024",
                "Mon May 06 10:00:{:02} UTC 2024",
                "Mon May 06 2024 10:00:{:02} GMT+0200 (Central European Summer Time)",
                "20240506T1000{:02}Z",
                "[06/May/2024:10:00:{:02} +0000]",
                "Mon, 06 May 2024 10:00:{:02} GMT",
                "May 6, 2024 @ 10:00:{:02}.000",
                "10:00:{:02}",
            )
        ),
    ],
)
def test_every_spelling_gives_the_same_times(tmp_path, name, spell):
    rows = [(f'"{spell(t)}"', prompt, output) for t, prompt, output in ROWS]
    assert_holds_the_rows(source_of(tmp_path, table(rows, f"{name},input_tokens,output_tokens")))


@pytest.mark.parametrize(
    ("times", "seconds"),
    [
        (["2024-05-06T10:00:00Z", "2024-05-06T15:31:00+05:30"], 60),
        (["5/6/2024 11:59:00 AM", "5/6/2024 12:01:00 PM"], 120),
        (["2024-03-10 01:59:00 PST", "2024-03-10 03:01:00 PDT"], 120),
        (["12/05/2024 23:59", "13/05/2024 00:01"], 120),
        (["05/12/2024 23:59", "05/13/2024 00:01"], 120),
    ],
)
def test_zones_noon_and_the_order_of_a_date(tmp_path, times, seconds):
    assert source_of(tmp_path, timed(times)).profile.seconds == seconds


def test_the_date_may_have_a_column_of_its_own(tmp_path):
    rows = [("2024-05-06", "23:59:00", 9, 9), ("2024-05-07", "00:01:00", 9, 9)]
    assert source_of(tmp_path, table(rows, "Date,Time,isl,osl")).profile.seconds == 120


@pytest.mark.parametrize(
    ("times", "cause"),
    [
        (["01/02/2024 10:00", "02/02/2024 10:00"], "the day or the month first"),
        (["1,250", "2,500"], "decimals or thousands"),
        ([5 * 10**10, 6 * 10**10], "whose unit cannot be told"),
    ],
)
def test_ambiguous_times_are_refused(tmp_path, times, cause):
    assert cause in refusal(tmp_path, timed(times))


def test_a_unit_that_cannot_be_read_is_not_taken_for_seconds(tmp_path):
    assert "no column holds the time" in refusal(tmp_path, timed([1, 2], "t_µs").encode("cp1252"))


def test_a_coarse_clock_is_spread_in_order(tmp_path):
    times = np.cumsum(np.random.default_rng(1).exponential(0.2, 2000))
    source = source_of(tmp_path, timed(times // 3 * 3))
    assert source.profile.arrival_cv == pytest.approx(1, abs=0.1)
    assert source.profile.rate == pytest.approx(2000 / times[-1], rel=0.01)
    assert any("ticks every 3 s" in note for note in source.profile.notes)
    assert [turn.prompt_tokens for turn in turns_of(one_lap(source))] == list(range(10, 2010))


def test_requests_that_truly_came_together_stay_together(tmp_path):
    times = np.repeat(np.cumsum(np.random.default_rng(1).exponential(2, 200)), 5)
    gaps = np.diff(times)
    profile = source_of(tmp_path, timed(times)).profile
    assert profile.arrival_cv == pytest.approx(gaps.std() / gaps.mean())
