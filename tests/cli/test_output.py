import json

import pytest

from zsl_cli.output import print_fields, print_json, print_table


def test_print_table_right_aligns_numbers_under_header(capsys):
    print_table([["a", 1, 0.12345, True], ["bcd", 200, 12.34, False]], ["name", "n", "value", ""])
    assert capsys.readouterr().out.splitlines() == [
        "name    n  value",
        "a       1  0.123  yes",
        "bcd   200   12.3  no",
    ]


def test_print_table_keeps_indentation_and_left_aligns_without_header(capsys):
    print_table([["  a", 1], ["  bc", 200]])
    assert capsys.readouterr().out == "  a   1\n  bc  200\n"


def test_print_table_prints_nothing_without_rows(capsys):
    print_table([], ["name"])
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    "text",
    ["[red]a[/red]", "[/]", "\\[b]", ":smile:", "https://a.example 1.5 'b'", "a\u2028b", "a  b"],
    ids=ascii,
)
def test_print_table_prints_text_literally(capsys, monkeypatch, text):
    monkeypatch.setenv("FORCE_COLOR", "1")
    print_table([[text, "end"]], [text, "end"])
    assert capsys.readouterr().out == f"{text}  end\n" * 2


def test_print_table_escapes_control_characters(capsys):
    print_table([["\x1b[2J\r", "end"]])
    assert capsys.readouterr().out == "\\x1b[2J\\r  end\n"


def test_print_table_aligns_tabs_and_newlines(capsys):
    print_table([["a\tb", "1"], ["c\nd", "2"]])
    assert capsys.readouterr().out.splitlines() == ["a       b  1", "c          2", "d"]


@pytest.mark.parametrize("terminal_type", ["dumb", "xterm"])
def test_print_table_does_not_wrap_or_truncate(capsys, monkeypatch, terminal_type):
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("TERM", terminal_type)
    long_text = " ".join(["word"] * 2000)
    print_table([[long_text, long_text]])
    assert capsys.readouterr().out == f"{long_text}  {long_text}\n"


def test_print_table_aligns_wide_and_combining_characters(capsys):
    print_table([["斑馬", 1], ["cafe\u0301", 2], ["okapi", 3]])
    assert capsys.readouterr().out.splitlines() == ["斑馬   1", "cafe\u0301   2", "okapi  3"]


def test_print_fields_labels_keys_and_skips_none(capsys):
    fields = {"h": 81.54, "gamma": None, "input_spec": {"sizes": [1, 2], "columns": []}}
    print_fields(fields, {"h": "H"})
    assert capsys.readouterr().out.splitlines() == ["H           81.5", "input spec  sizes=1, 2"]


def test_print_json_escapes_control_characters(capsys):
    value = {"\x9b2J": ["\x1b\x7f\x85\u2028", "\\\x9b", "斑馬"]}
    print_json(value)
    output = capsys.readouterr().out
    assert json.loads(output) == value
    assert output.replace("\n", "").isprintable()
    assert "斑馬" in output
