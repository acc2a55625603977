"""The command tree, and the conversion of exceptions to exit statuses."""

import logging
import sys
from typing import Annotated

import typer

import zsl_runtime
from zsl_cli.commands import (
    adapt,
    bench,
    calibrate,
    classes,
    cluster,
    compare,
    demo,
    doctor,
    embed,
    evaluate,
    export,
    info,
    inspect,
    predict,
    serve,
    train,
)
from zsl_cli.output import EXIT_ERROR, print_message

_LOGGER_NAMES = ("zsl", "zsl_runtime", "zsl_train", "zsl_export", "zsl_cli")

app = typer.Typer(
    help="Recognise classes that you have no examples of. Start with: zsl demo",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.command("demo")(demo.run_demo)
app.command("train")(train.train_model)
app.command("export")(export.export_model)
app.command("predict")(predict.predict_labels)
app.command("serve")(serve.serve_model)
app.command("evaluate")(evaluate.evaluate_model)
app.command("adapt")(adapt.adapt_model)
app.command("calibrate")(calibrate.calibrate_model)
app.command("compare")(compare.compare_methods)
app.command("inspect")(inspect.inspect_classes)
app.command("cluster")(cluster.cluster_new_samples)
app.command("embed")(embed.embed_images)
app.command("info")(info.show_info)
app.command("doctor")(doctor.check_environment)
app.command("bench")(bench.benchmark_model)
app.add_typer(classes.app, name="classes")


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_message(record.getMessage())


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"zsl {zsl_runtime.__version__}")
        raise typer.Exit


@app.callback()
def apply_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Show no progress.")] = False,
) -> None:
    """Send the packages' log records to stderr. It runs before every command."""
    for name in _LOGGER_NAMES:
        logger = logging.getLogger(name)
        logger.setLevel(logging.WARNING if quiet else logging.INFO)
        logger.handlers = [_StderrHandler()]
        logger.propagate = False


def _format_error(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "There is not enough memory."
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    return str(error)


def main() -> None:
    """Run `zsl`. An error that the user can act on is printed without a traceback."""
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="zsl")
    except (zsl_runtime.ZslError, OSError, MemoryError) as error:
        print_message(f"Error: {_format_error(error)}")
        sys.exit(EXIT_ERROR)
