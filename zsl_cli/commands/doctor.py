"""`zsl doctor`: diagnose the installation."""

from typer import Exit

from zsl_cli.options import JsonOption
from zsl_cli.output import EXIT_PARTIAL_FAILURE, print_json, print_table
from zsl_runtime.backends.diagnostics import diagnose_environment


def check_environment(as_json: JsonOption = False) -> None:
    """Check onnxruntime, the GPU and its libraries, and say how to fix them.

    Example: zsl doctor
    """
    findings = diagnose_environment()
    if as_json:
        print_json([finding._asdict() for finding in findings])
    else:
        print_table(
            [subject, f"{state}. Fix: {fix}" if fix else state] for subject, state, fix in findings
        )
    if any(finding.fix for finding in findings):
        raise Exit(EXIT_PARTIAL_FAILURE)
