"""`--config`: a command's options from a TOML file."""

import tomllib
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option

from fundusfast.errors import InputError, require

_PATHS = ("manifest", "out", "source", "images", "source_images", "cache_dir", "weights", "peft")


def _use(context: Context, path: Path | None) -> None:
    """The file's values become the defaults, so the command line wins."""
    if path is None:
        return
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise InputError(f"{path} is not TOML in UTF-8: {error}") from None
    parameters = {parameter.name: parameter for parameter in context.command.params if parameter.name != "config"}
    defaults: dict[str, Any] = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if context.command.name == "check" and (name == "out" or name not in parameters):
            continue  # the file is a `train` command's
        require(name in parameters, f"{path} sets {key!r}, which is no option of `{context.command_path}`")
        texts = _texts(value)
        if name in _PATHS:
            texts = [str(path.parent / Path(text).expanduser()) for text in texts]
        defaults[name] = texts if parameters[name].multiple else ",".join(texts)
    context.default_map = defaults


def _texts(value: Any) -> list[str]:
    """As they would be typed, so that the options' own parsing checks them. A table gives NAME=VALUE."""
    if isinstance(value, dict):
        return [
            f"{name}{'.' if isinstance(inner, dict) else '='}{text}"
            for name, inner in value.items()
            for text in _texts(inner)
        ]
    return [str(item) for item in value] if isinstance(value, list) else [str(value)]


Config = Annotated[
    Path | None, Option(help="A TOML file of options; those given here win.", callback=_use, is_eager=True)
]
