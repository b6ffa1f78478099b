"""The results format, and the report made from it."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
from matplotlib.image import imread

from elasticllm.core.errors import ElasticLLMError
from elasticllm.replay.figure import draw_runs
from elasticllm.replay.results import Results, read_results, write_results
from elasticllm.replay.summary import summarize

# Written by a real run. Never regenerate it: it stands for the files that users already have.
SAMPLE = Path(__file__).with_name("results-v1.json")
DOCS = Path(__file__).parents[2] / "docs" / "replay.md"

BASE = {
    "timestamps": [1000.0, 1001.0, 1002.0, 1004.0],
    "tp_level_records": [1, 2, 2, 1],
    "cache_usage_records": [0, 0.9, 0.25, 0],
    "arrival_times": [1000.25, 1000.5, 1002.5],
    "e2e_latencys": [1.0, 3.0, 0.5],
    "queueing_latencys": [0.0, 2.0, 0.125],
    "serving_latencys": [1.0, 1.0, 0.375],
}


def save(name, content):
    Path(name).write_text(content if isinstance(content, str) else json.dumps(content))
    return Path(name)


def test_a_version_1_file_keeps_every_key_and_value():
    original = json.loads(SAMPLE.read_text())
    write_results(Path("again.json"), read_results(SAMPLE))
    again = json.loads(Path("again.json").read_text())
    assert original["format_version"] == 1
    assert BASE.keys() < original.keys()
    assert {key: again[key] for key in original} == original


def test_every_key_is_documented():
    results = read_results(SAMPLE).model_dump()
    keys = {*results, *results["reshapes"][0], *results["settings"]}
    assert keys - set(re.findall(r"`(\w+)`", DOCS.read_text())) == set()


def test_keys_added_later_and_other_encodings_do_no_harm():
    Path("later.json").write_text(
        json.dumps(BASE | {"added_later": 1, "format_version": 1.0}), encoding="utf-16"
    )
    assert read_results(Path("later.json")) == Results(**BASE)


def test_the_summary_claims_only_what_the_file_has():
    assert summarize(Results(**BASE)) == {
        "Requests": "3 finished",
        "Duration": "4.0 s",
        "Queueing": "p50 125 ms, p99 2.0 s",
        "Serving": "p50 1.0 s, p99 1.0 s",
        "End to end": "p50 1.0 s, p99 3.0 s",
        "Width": "1 -> 2 -> 1",
        "Peak cache usage": "90%",
    }


def test_the_summary_counts_worker_time_and_owns_up_to_a_late_client():
    summary = summarize(Results(**BASE, worker_records=[1, 2, 3, 1], max_send_delay_s=2))
    assert summary["Worker time"].startswith("9 s")
    assert "2.0 s late" in summary["Note"]


def test_the_figure_draws_the_data_from_the_start_of_the_run():
    failure = {"arrival_time": 1003.5, "status": 429, "message": "full"}
    run = Results(**BASE, failures=[failure], unanswered_arrival_times=[1003.75])
    width, cache, arrivals, latency = draw_runs({"run": run}).axes
    assert width.lines[0].get_xydata().tolist() == [[0, 1], [1, 2], [2, 2], [4, 1]]
    assert cache.lines[0].get_ydata().tolist() == BASE["cache_usage_records"]
    assert arrivals.patches[0].get_data().values.tolist() == [2, 0, 1, 2]
    points = {line.get_label(): line.get_xydata().tolist() for line in latency.lines}
    assert points["queueing"] == [[0.25, 0], [0.5, 2], [2.5, 0.125]]
    assert points["serving"] == [[0.25, 1], [0.5, 1], [2.5, 0.375]]
    assert points["failed"][0][0] == 3.5


def test_the_labels_of_close_reshapes_do_not_cover_each_other():
    reshape = {"from": [1] * 8, "to": [4, 2, 1, 1], "reason": "", "pause_s": 0.008}
    reshape |= {"duration_s": 1, "bytes_moved": 1}
    reshapes = [reshape | {"time": 1000 + time} for time in (0.2, 1.5, 1.6, 1.7, 1.8, 3.7, 3.9)]
    figure = draw_runs(dict.fromkeys("abc", Results(**BASE, reshapes=reshapes)))
    figure.draw_without_rendering()
    labels = figure.axes[0].texts
    assert len(labels) >= 3
    assert labels[0].get_text() == "8×1 → 4+2+2×1, pause 8.0 ms"
    boxes = [label.get_window_extent() for label in labels]
    assert [box.count_overlaps(boxes) for box in boxes] == [1] * len(boxes)


def test_a_page_shows_runs_side_by_side_and_needs_no_other_file(cli):
    failure = {"arrival_time": 1001, "status": 500, "message": "<b>broken</b>"}
    other = save("$a_$ <i>.json", BASE | {"failures": [failure]})
    assert cli("report", SAMPLE, other).exit_code == 0
    page = Path("report.html").read_text()
    assert re.findall(r'<th scope="col">(.*?)</th>', page) == ["results-v1", "$a_$ &lt;i&gt;"]
    assert page.count(", pause ") == len(read_results(SAMPLE).reshapes) > 0
    assert "&lt;b&gt;broken" in page
    assert not re.search(r"<(script|b|i)\b", page)
    assert all(
        link.startswith(("#", "data:")) for link in re.findall(r'(?:href|src)="(.*?)"', page)
    )


def test_a_picture_of_runs_with_one_name_and_of_one_with_no_data(cli):
    Path("other").mkdir()
    empty = save("other/run.json", {key: [] for key in BASE})
    cli("report", shutil.copy(SAMPLE, "run.json"), empty, "--out", "both.PNG")
    cli("report", empty, "--out", "one.png")
    assert imread("both.PNG").shape[1] > imread("one.png").shape[1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("TIMESTAMP,ContextTokens", "is not JSON"),
        ("[]", "one JSON object"),
        ({"timestamps": []}, "missing: tp_level_records, cache_usage_records, arrival_times"),
        (BASE | {"format_version": 2}, "format_version 2, but this ElasticLLM reads only 1"),
        (BASE | {"e2e_latencys": []}, "e2e_latencys has 0 values, but arrival_times has 3"),
        (BASE | {"worker_records": [1]}, "worker_records has 1 values, but timestamps has 4"),
        (BASE | {"cache_usage_records": [0, 90, 25, 0]}, "cache_usage_records.1 is 90"),
        (BASE | {"arrival_times": [0, 1, float("nan")]}, "arrival_times.2 is nan"),
    ],
)
def test_bad_results_are_refused_with_the_cause(cli, content, message):
    with pytest.raises(ElasticLLMError, match=re.escape(message)):
        cli("report", save("bad.json", content))
    assert not Path("report.html").exists()


def test_an_unknown_kind_of_report(cli):
    with pytest.raises(ElasticLLMError, match=r"ends in \.html or \.png"):
        cli("report", SAMPLE, "--out", "report.pdf")


def test_without_matplotlib_the_error_names_the_extra(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ElasticLLMError, match="the `report` extra"):
        cli("report", SAMPLE)
