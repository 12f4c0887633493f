"""Turns a CustomTrainer's function into a command."""

import ast
import inspect
from pathlib import Path

from shunter.api.errors import InvalidInput
from shunter.client.inputs import CustomTrainer

MAX_SOURCE_BYTES = 120_000  # Linux refuses a longer argument


def function_command(trainer: CustomTrainer, *, distributed: bool) -> list[str]:
    """The source is an argument of its own, so no shell ever reads it."""
    launcher = Path(__file__).with_name("function_launcher.py").read_text(encoding="utf-8")
    words = ["python", "-c", launcher, "torch" if distributed else "plain", _script(trainer)]
    # Kubernetes would replace $(NAME), and turns $$ back into $.
    return [word.replace("$", "$$") for word in [*words, *(trainer.packages_to_install or [])]]


def _script(trainer: CustomTrainer) -> str:
    name = getattr(trainer.func, "__name__", "")
    try:
        source = inspect.getsource(trainer.func)
    except (OSError, TypeError):
        source = ""
    if not source or not name.isidentifier() or inspect.ismethod(trainer.func):
        raise InvalidInput("func", "must be a function defined with def, in a file or a notebook")
    arguments = trainer.func_args or {}
    try:
        ast.literal_eval(repr(arguments))
        inspect.signature(trainer.func).bind(**arguments)
    except (ValueError, SyntaxError):
        fix = "use numbers, strings, booleans, None, and lists or dictionaries of them"
        raise InvalidInput("func_args", f"has a value that cannot be sent; {fix}") from None
    except TypeError as error:
        raise InvalidInput("func_args", f"does not fit {name}(): {error}") from None
    # Dedenting a nested function would change its multi-line strings.
    block = f"if True:\n{source}" if source[0].isspace() else source
    script = f'{block}\n\nif __name__ == "__main__":\n    {name}(**{arguments!r})\n'
    if len(script.encode()) > MAX_SOURCE_BYTES:
        fix = "put large code in an image, and data in a dataset"
        raise InvalidInput("func", f"is over {MAX_SOURCE_BYTES:,} bytes with its arguments; {fix}")
    return script
