"""python -m benchmarks [NAME[.PART]...]: each prints its tables as Markdown.

NAME is a module of this package, and PART one of its functions that takes no arguments.
"""

import sys
from importlib import import_module

DEFAULT_BENCHMARKS = [
    "main_job",
    "accuracy_check",
    "prompts",
    "methods",
    "sensors",
    "monitoring",
    "cifar",
    "descriptions",
    "articles",
    "fine_tuning",
    "field",
    "cameras",
    "first_result",
    "training_speed",
    "rows",
    "serving",
    "scaling",
    "pipeline",
]

for name in sys.argv[1:] or DEFAULT_BENCHMARKS:
    module_name, _, part_name = name.partition(".")
    if module_name not in [*DEFAULT_BENCHMARKS, "gpu"]:
        choices = ", ".join(DEFAULT_BENCHMARKS)
        sys.exit(f"There is no benchmark {name!r}. Choose from {choices} and gpu.")
    print(f"\n# {name}", flush=True)
    getattr(import_module(f"benchmarks.{module_name}"), part_name or "main")()
