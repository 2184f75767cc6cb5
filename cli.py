"""The `fieldfit` command. Lightning is imported only by the subcommands that need it."""

import argparse
import difflib
import gc
import importlib
import io
import json
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import yaml

CONFIGS = Path(__file__).resolve().parent / "configs"
COMMANDS = ("fit", "validate", "test", "predict")
# Options whose values are looked up in a file's contents, and not in the file system.
NAMING = {
    f"data.{name}" for name in ("time", "states", "controls", "trajectory", "space", "axes", "long")
}
# One name in a list: in quotes, or up to a comma that is outside all brackets.
NAME = re.compile(r"""\s*(?:"[^"]*"|'[^']*'|(?:\[[^]]*]|\([^)]*\)|[^,])+)""")
USAGE = """\
fieldfit learns the differential equation behind sampled trajectories, and simulates it.

usage:
  fieldfit list
  fieldfit fit      --config NAME_OR_YAML [--config ...] [--data.* --model.* --trainer.*]
                    [--output report.json] [--plot P.png]
  fieldfit validate --ckpt_path C [--data.path FILE] [--output metrics.json]
  fieldfit test     --ckpt_path C [--data.path FILE] [--output metrics.json] [--plot P.png]
  fieldfit predict  --ckpt_path C --data.path FILE --output FILLED [--horizon T] [--plot P.png]
  fieldfit export   --ckpt_path C --output model.py|field.onnx|field.pt2

your own file:
  fieldfit fit --config fnode/file --data.path runs.csv \\
      --data.time t --data.states "[x,y]" --data.controls u --data.trajectory run

all options:
  fieldfit fit --help
  fieldfit fit --data.help FileData
  fieldfit fit --model.help FNODE"""


class UsageError(Exception):
    pass


def shipped() -> dict[str, Path]:
    return {f"{path.parent.name}/{path.stem}": path for path in sorted(CONFIGS.glob("*/*.yaml"))}


def config_path(name: str) -> str:
    """A file of the user's wins over a shipped config of the same name."""
    if is_config(name):
        return name
    if name in shipped():
        return str(shipped()[name])
    close = difflib.get_close_matches(name, shipped(), 1)
    hint = f" Did you mean {close[0]}?" if close else ""
    raise UsageError(
        f"--config {name} is neither a file nor a shipped config.{hint} See `fieldfit list`"
    )


def import_models() -> None:
    """The slow imports, which a command makes only once its arguments call for them."""
    if "lightning_modules" in sys.modules:
        return
    # By default torch's threads spin so long that a fit beside another job is many times slower.
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    # Searching their objects for garbage, now and at exit, would take a quarter of a short run.
    gc.disable()
    try:
        importlib.import_module("lightning_modules.commands")
    finally:
        gc.freeze()
        gc.enable()


def is_config(word: str) -> bool:
    """Whether this is a mapping spelled out, or a file that may hold one."""
    return word.lstrip().startswith("{") or Path(word).is_file()


def read_config(config: str) -> dict[str, Any]:
    try:
        spelled_out = config.lstrip().startswith("{")
        content = yaml.safe_load(config if spelled_out else Path(config).read_text("utf-8"))
    except (yaml.YAMLError, UnicodeDecodeError) as error:
        raise UsageError(f"{config} is not YAML in UTF-8: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict | None):
        raise UsageError(f"{config} must map options to values, as a run's config.yaml does")
    return content or {}


def dotted(options: dict[str, Any], folder: Path = Path(), prefix: str = "") -> dict[str, Any]:
    """Nested options under their short names, such as `data.path`. `folder` holds their config."""
    flat = {}
    for key, value in options.items():
        name = f"{prefix}{key}".replace(".init_args", "")
        if name in ("data", "model") and isinstance(value, str):
            beside = value if value.lstrip().startswith("{") else str(folder / value)
            value = read_config(beside) if is_config(beside) else value
        flat[name] = value
        if isinstance(value, dict):
            flat |= dotted(value, folder, f"{name}.")
    return flat


def names_quoted(value: str) -> str:
    """A typed list of names, which YAML would take for more than text: `[NO, Power [kW]]`."""
    if not (listed := re.fullmatch(r"\s*\[(.*)]\s*", value, re.DOTALL)):
        return value
    names = filter(None, map(str.strip, NAME.findall(listed[1])))
    kept = re.compile(r"""-?(0|[1-9]\d*)|".*"|'.*'""")
    quoted = (n if kept.fullmatch(n) else json.dumps(n, ensure_ascii=False) for n in names)
    return f"[{', '.join(quoted)}]"


def lightning_args(args: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """The checkpoint's settings, then the configs, and last the options that overrule them.

    Beside these arguments comes what the user has given, in a config or on the command line.
    """
    command = args[0]
    configs: list[str] = []
    rest: list[str] = []
    configured: dict[str, Any] = {}
    typed: dict[str, Any] = {}
    words = [
        part
        for word in args[1:]
        for part in (word.split("=", 1) if word.startswith("--") else [word])
    ]
    while words:
        word = words.pop(0)
        if word in ("--config", "-c") and words:
            config = config_path(words.pop(0))
            configs += ["--config", config]
            folder = Path() if config.lstrip().startswith("{") else Path(config).parent
            configured |= dotted(read_config(config), folder)
        elif word.startswith("--") and words and not words[0].startswith("--"):
            name = word[2:].replace(".init_args", "")
            value = words.pop(0)
            if name in NAMING:  # an ASCII locale leaves θ as escaped bytes
                value = value.encode("utf-8", "surrogateescape").decode("utf-8", "surrogateescape")
                value = names_quoted(value)
            typed |= dotted({name: None if value == "null" else value})
            if name == "data.rows":  # jsonargparse fails on a bare `100:`, which YAML calls a key
                word = "--config"
                value = json.dumps({"data": {"init_args": {"rows": typed[name]}}})
            rest.append(f"{word}={value}")
        else:
            rest.append(word)
    given = configured | typed
    helping = any(word in ("-h", "--help") or ".help" in word for word in rest)
    if given.get("ckpt_path") is not None:
        import_models()
        from lightning_modules.saved_options import saved_config

        saved = saved_config(str(given["ckpt_path"]), command, given)
        configs = ["--config", json.dumps(saved), *configs]
    elif command != "fit" and not helping:
        raise UsageError(f"{command} needs --ckpt_path, the best.ckpt that fit has named")
    elif not (configs or helping or "model" in given):
        raise UsageError("fit needs --config, such as fnode/file. See `fieldfit list`")
    return [command, *configs, *rest], given


class ExportParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def export(args: Sequence[str]) -> None:
    parser = ExportParser(prog="fieldfit export", description="Write the field for other programs.")
    parser.add_argument("--ckpt_path", required=True, help="The best.ckpt that fit has named.")
    parser.add_argument("--output", required=True, help="A .py, .onnx or .pt2 file.")
    parser.add_argument("--model.field", dest="field", help="Your own class, if the model has one.")
    options = parser.parse_args(args)
    import_models()
    from lightning_modules import checkpoint, export

    path = options.ckpt_path
    field = options.field
    checkpoint.check_field(path, checkpoint.read(path), field, "--model.field ")
    inputs = export(checkpoint.load(path, field), options.output, keep=[path])["inputs"]
    print(f"Wrote {options.output}. Its inputs are: {', '.join(inputs)}")


def run(args: Sequence[str]) -> None:
    if not args or args[0] in ("-h", "--help"):
        print(USAGE)
    elif args[0] == "list":
        for name, path in shipped().items():
            print(f"{name:<20}{path.read_text(encoding='utf-8').splitlines()[0].removeprefix('#')}")
    elif args[0] == "export":
        export(args[1:])
    elif args[0] not in COMMANDS:
        raise UsageError(
            f"{args[0]!r} is not one of {', '.join(COMMANDS)}, export or list. "
            "See `fieldfit --help`"
        )
    else:
        arguments, given = lightning_args(args)
        import_models()
        from lightning_modules.commands import Commands
        from lightning_modules.training import running

        with running():
            Commands(arguments, given)


def expected(error: BaseException | None) -> BaseException | None:
    """The cause of `error` that is the user's to mend, if there is one."""
    kinds = (
        "UsageError",
        "InputError",
        "SolverError",
        "ArgumentError",
        "MisconfigurationException",
    )
    found = None
    while error is not None:
        if type(error).__name__ in kinds or (
            found is None and isinstance(error, OSError | MemoryError)
        ):
            found = error
        if isinstance(error, RuntimeError) and re.search("(allocate|out of) memory", str(error)):
            found = MemoryError()
        error = error.__cause__
    return found


def main(args: Sequence[str] | None = None) -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="surrogateescape")
    try:
        run(sys.argv[1:] if args is None else args)
    except Exception as error:
        cause = expected(error)
        if cause is None:
            raise
        # Every process meets the same bad input, and the first one speaks for all.
        rank = os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or "0"
        if rank == "0" or type(cause).__name__ != "InputError":
            print(f"fieldfit: error: {str(cause) or 'there is not enough memory'}", file=sys.stderr)
        raise SystemExit(2) from None


if __name__ == "__main__":
    main()
