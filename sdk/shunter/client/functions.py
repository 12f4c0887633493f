"""Turns a CustomTrainer's function into a command."""

import ast
import inspect
from pathlib import Path

from shunter.api.errors import InvalidInput
from shunter.client.inputs import CustomTrainer

MAX_BYTES = 120_000  # Linux refuses a longer argument or variable
ARGUMENTS_VARIABLE = "SHUNTER_FUNC_ARGS"


def function_command(trainer: CustomTrainer, *, distributed: bool) -> list[str]:
    """The source is an argument of its own, so no shell ever reads it."""
    launcher = Path(__file__).with_name("function_launcher.py").read_text(encoding="utf-8")
    words = ["python", "-c", launcher, "torch" if distributed else "plain", _script(trainer)]
    # Kubernetes would replace $(NAME), and turns $$ back into $.
    return [word.replace("$", "$$") for word in words]


def function_variables(trainer: CustomTrainer) -> dict[str, str]:
    """In variables, because any of these may hold a credential and have to move to a Secret."""
    arguments = trainer.func_args or {}
    try:
        ast.literal_eval(text := repr(arguments))
        inspect.signature(trainer.func).bind(**arguments)
    except (ValueError, SyntaxError):
        fix = "use numbers, strings, booleans, None, and lists or dictionaries of them"
        raise InvalidInput("func_args", f"has a value that cannot be sent; {fix}") from None
    except TypeError as error:
        raise InvalidInput("func_args", f"does not fit the function: {error}") from None
    variables = {ARGUMENTS_VARIABLE: _sized(text.replace("$", r"\x24"), "func_args")}
    if trainer.packages_to_install:
        variables["SHUNTER_PACKAGES"] = "\n".join(trainer.packages_to_install)
        if trainer.pip_index_urls:
            first, *others = trainer.pip_index_urls
            variables |= {"PIP_INDEX_URL": first, "PIP_EXTRA_INDEX_URL": " ".join(others)}
    return variables


def _script(trainer: CustomTrainer) -> str:
    name = getattr(trainer.func, "__name__", "")
    try:
        source = inspect.getsource(trainer.func)
    except (OSError, TypeError):
        source = ""
    if not source or not name.isidentifier() or inspect.ismethod(trainer.func):
        raise InvalidInput("func", "must be a function defined with def, in a file or a notebook")
    # Dedenting a nested function would change its multi-line strings.
    block = f"if True:\n{source}" if source[0].isspace() else source
    call = f"{name}(**ast.literal_eval(os.environ[{ARGUMENTS_VARIABLE!r}]))"
    return _sized(
        f'{block}\n\nif __name__ == "__main__":\n    import ast, os\n    {call}\n', "func"
    )


def _sized(text: str, field: str) -> str:
    if len(text.encode()) > MAX_BYTES:
        fix = "put large code in an image, and data in a dataset"
        raise InvalidInput(field, f"is over {MAX_BYTES:,} bytes; {fix}")
    return text
