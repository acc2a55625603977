"""`zsl info`: a bundle's summary."""

from zsl_cli.options import JsonOption, ModelArgument
from zsl_cli.output import print_fields, print_json
from zsl_runtime.bundle.archive import Bundle
from zsl_runtime.bundle.summary import summarize_bundle


def show_info(model_path: ModelArgument, as_json: JsonOption = False) -> None:
    """Show a bundle's input, contents, thresholds and provenance.

    Example: zsl info model.zsl
    """
    summary = summarize_bundle(Bundle.load(model_path))
    if as_json:
        print_json(summary)
        return
    provenance = summary.pop("provenance")
    print_fields(summary | provenance)
