import json

import numpy as np

from zsl_runtime.evaluation.detection_delay import compute_event_metrics, summarize_runs
from zsl_runtime.inference.events import EventDetector, format_event_header, format_events
from zsl_runtime.inference.monitor_results import MonitorPrediction


def detect_events(pattern, **options):
    """Debounce one row for each character: "." is normal, "!" an error, "?" unknown, "|" first."""
    detector = EventDetector(3, 2, **options)
    events = []
    for index, character in enumerate(pattern):
        prediction = MonitorPrediction(
            str(index),
            "unknown" if character == "?" else "seen",
            nearest=character,
            confidence=0.5,
            abnormality={".": 0.5, "|": 0.5, "!": None}.get(character, 2.0),
            is_first=character == "|",
        )
        events += detector.update(prediction, {"time": f"t{index}"})
    return events + detector.close()


def test_event_detector_debounces_both_edges():
    events = detect_events("aa.abb.b!!b..aa..")
    assert [(event.state, event.start, event.end, event.label) for event in events] == [
        ("open", "3", None, "b"),
        ("cleared", "3", "10", "b"),
    ]
    assert (events[1].alarm_rows, events[1].agreement) == (5, 0.8)


def test_event_detector_ends_an_event_with_its_run():
    events = detect_events("aaa|??b", reports_open=False)
    assert [(event.event, event.state, event.label) for event in events] == [
        (1, "interrupted", "a"),
        (2, "interrupted", None),
    ]


def test_format_events_has_the_same_fields_in_csv_and_json():
    events = detect_events("aaa", reports_open=False)
    record = json.loads(format_events(events, as_json=True))
    assert format_event_header(["time"], as_json=False).decode().strip().split(",") == list(record)
    assert format_events(events, as_json=False) == b"1,interrupted,0,2,3,a,a,1.0,,t0,t2\n"


def test_summarize_runs_measures_delay_and_false_events():
    abnormality = np.array([2.0 * (character == "x") for character in "xxx....xxxx" + "......"])
    labels = ["normal"] * 6 + ["leak"] * 5 + ["normal"] * 3 + ["drift"] * 3
    groups = ["first"] * 11 + ["second"] * 6
    is_normal = np.array(labels) == "normal"
    runs = summarize_runs(abnormality, labels, is_normal, groups, EventDetector(3, 2))
    assert [run.faults for run in runs] == [[("leak", 6, 11, 3)], [("drift", 14, 17, None)]]
    assert compute_event_metrics(runs) == {
        "false_alarm_events": 1,
        "fault_periods": 2,
        "detected_periods": 1,
        "median_detection_delay": 3,
    }
