import tracemalloc

import msgspec
import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.support.plant import CORRELATION, SENSORS, create_monitor_spec, simulate_plant
from tests.support.synthetic import write_rows
from zsl_runtime.bundle.monitor_spec import MonitorSpec
from zsl_runtime.inference.sensor_explanation import explain_sensors
from zsl_runtime.preprocessing.monitor_rows import MonitorPreprocessor
from zsl_runtime.preprocessing.monitor_state import MonitorColumns, MonitorState
from zsl_runtime.preprocessing.sensor_faults import DROPOUT, MISSING, STUCK
from zsl_runtime.preprocessing.windows import compute_band_powers


def run_monitor(spec, rows, groups=()):
    values, errors = MonitorState(spec).update(rows, {}, groups)
    return MonitorColumns.split(values, spec), errors


def test_window_statistics_match_their_definitions():
    spec = create_monitor_spec(7)
    rows = simulate_plant("a", 40, 0)
    columns, _ = run_monitor(spec, rows)
    standardized = rows.astype(float) - 100
    innovations = standardized - 0.1 * np.vstack([standardized[:1], standardized[:-1]])
    whitened = standardized @ spec.baseline.whitening
    for end in (1, 3, 7, 8, 40):
        window = slice(max(end - 7, 0), end)
        energies = [whitened[window].var(0), np.square(innovations[window]).mean(0)]
        expected = np.append(rows[window].mean(0), np.log1p(np.concatenate(energies) / 4))
        assert_allclose(columns.features[end - 1], expected, rtol=1e-5, atol=1e-6)
        assert columns.abnormality[end - 1] == pytest.approx((whitened[window] ** 2).mean() / 3.5)


def test_band_powers_match_a_tapered_fft():
    segment = np.random.default_rng(0).normal(5, 1, 16)
    taper = 1 - np.cos(2 * np.pi * np.arange(16) / 16)
    powers = np.abs(np.fft.rfft((segment - segment.mean()) * taper)) ** 2 / 16
    expected = [powers[1:3].sum(), powers[3:].sum()]
    assert_allclose(compute_band_powers(segment, np.array([1, 3])), expected)


@pytest.mark.parametrize(("window", "has_spectrum"), [(1, False), (6, False), (40, True)])
@pytest.mark.parametrize("batch_size", [1, 2, 37])
def test_monitor_state_does_not_depend_on_batch_size(window, has_spectrum, batch_size):
    spec = create_monitor_spec(window, has_spectrum=has_spectrum)
    rows = simulate_plant("normal", 200, 1)
    rows[20:30, 1] = np.nan
    rows[33:60, 5] = 103
    rows[70] = np.nan
    rows[90, 2] = 1e12
    groups = ["first"] * 120 + ["second"] * 80
    expected, expected_errors = MonitorState(spec).update(rows, {}, groups)
    state = MonitorState(spec)
    batches = [slice(start, start + batch_size) for start in range(0, 200, batch_size)]
    actual = np.vstack([state.update(rows[batch], {}, groups[batch])[0] for batch in batches])
    assert list(expected_errors) == [70]
    assert_allclose(actual, expected, rtol=1e-6, atol=1e-6)
    # A new group has no memory of the previous one.
    assert_allclose(expected[120:], MonitorState(spec).update(rows[120:], {})[0])


def test_window_forgets_an_outlier():
    spec = create_monitor_spec(5)
    rows = simulate_plant("normal", 30, 2)
    expected, _ = run_monitor(spec, rows)
    rows[3, 0] = 1e14
    actual, _ = run_monitor(spec, rows)
    assert actual.abnormality[3:8].min() > 1
    assert_allclose(actual.features[9:], expected.features[9:], atol=1e-5)


def test_missing_sensor_gives_marginal_t_squared():
    rows = simulate_plant("a", 5, 3)
    rows[:, 2] = np.nan
    columns, _ = run_monitor(create_monitor_spec(1), rows)
    others = [0, 1, 3, 4, 5, 6, 7]
    deviations = rows[:, others].astype(float) - 100
    t_squared = (deviations @ np.linalg.inv(CORRELATION[others][:, others]) * deviations).sum(1)
    assert_allclose(columns.abnormality, (t_squared + 1) / 8 / 3.5, rtol=1e-5)


@pytest.mark.parametrize(
    ("value", "code", "first_row"),
    [(np.nan, MISSING, 10), (np.inf, MISSING, 10), (0, DROPOUT, 10), (130, STUCK, 14)],
)
def test_dead_sensor_is_named_and_raises_no_lasting_alarm(value, code, first_row):
    rows = simulate_plant("normal", 60, 4)
    rows[10:, 3] = value
    columns, errors = run_monitor(create_monitor_spec(20), rows)
    expected = np.zeros((60, 8))
    expected[first_row:, 3] = code
    assert (columns.fault_codes == expected).all()
    assert columns.abnormality[first_row:].max() < 1
    assert not errors


def test_saturation_and_shutdown_are_evidence_but_a_frozen_source_is_an_error():
    rows = simulate_plant("normal", 60, 5)
    rows[:20, 0] = 112
    rows[20:40, 1:5] = 110
    rows[40:] = rows[40]
    columns, errors = run_monitor(create_monitor_spec(1), rows)
    assert not columns.fault_codes[:20].any()
    assert (columns.fault_codes[24:40, 1:5] == STUCK).all()
    assert columns.abnormality[:40].min() > 1
    assert list(errors) == list(range(44, 60))


def test_monitor_state_has_flat_memory():
    state = MonitorState(create_monitor_spec(40, has_spectrum=True))
    rows = simulate_plant("normal", 450, 6)
    rows[np.random.default_rng(0).random(rows.shape) < 0.1] = np.nan
    tracemalloc.start()
    sizes = []
    for chunk in np.split(rows, 3):
        for row in chunk:
            state.update_run(row[None])
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[2] - sizes[1] < 10_000


def test_explain_sensors_names_direction_and_skips_faulty_sensors():
    spec = create_monitor_spec(20)
    rows = simulate_plant("a", 20, 7)
    rows[:, 4] -= 5
    rows[:, 6] += 4 * (-1) ** np.arange(20)
    rows[-1, 7] = np.nan
    rows[:-1, 7] += 9
    ranking = dict(explain_sensors(spec, SENSORS, run_monitor(spec, rows)[0])[-1])
    assert set(ranking) == {"s0 high", "s4 low", "s6 fluctuating"}
    assert ranking["s0 high"] == pytest.approx(7, abs=0.7)


def test_preprocessor_reads_gaps_groups_and_kept_columns(tmp_path):
    spec = create_monitor_spec(3)
    preprocessor = MonitorPreprocessor(8, tuple(SENSORS), kept_columns=("time",), monitor=spec)
    header = ["time", "group", *SENSORS]
    rows = [
        [f"08:0{index}", index // 4, *row]
        for index, row in enumerate(simulate_plant("normal", 6, 8).tolist())
    ]
    rows[1][2], rows[2][3], rows[3][4] = "Bad", "", "12 kPa"
    (table,) = preprocessor.batch_files([write_rows(tmp_path / "rows.csv", [header, *rows])], 100)
    (mappings,) = preprocessor.batch_samples(
        [dict(zip(header, row, strict=True)) for row in rows], 100
    )
    assert_allclose(table.values, mappings.values)
    columns = MonitorColumns.split(table.values, spec)
    assert np.argwhere(columns.fault_codes == MISSING).tolist() == [[1, 0], [2, 1]]
    assert columns.is_first.tolist() == [1, 0, 0, 0, 1, 0]
    assert list(table.errors) == list(mappings.errors) == [3]
    assert table.names[5].kept_cells == {"time": "08:05"}


@pytest.mark.parametrize(
    ("part", "key", "value"),
    [("baseline", "scale", [1.0]), ("checks", "stuck_rows", []), ("spectrum", "sensors", [1, 8])],
)
def test_monitor_spec_rejects_inconsistent_lists(part, key, value):
    stored = msgspec.to_builtins(create_monitor_spec(40, has_spectrum=True))
    stored[part][key] = value
    with pytest.raises(msgspec.ValidationError):
        msgspec.convert(stored, MonitorSpec)
