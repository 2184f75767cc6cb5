"""The options that a checkpoint supplies to a command."""

from typing import Any

from datamodules import FileData, FractionalData, OrdinaryData, PartialData, PolarMotionData
from datamodules.errors import require
from lightning_modules import checkpoint

DATA = {
    f"datamodules.{kind.__name__}"
    for kind in (FileData, FractionalData, OrdinaryData, PartialData, PolarMotionData)
}
# Options that describe the training file, and so say nothing about another one.
OF_ONE_FILE = ("rows", "split", "test_path", "context")


def saved_config(path: str, command: str, given: dict[str, Any]) -> dict[str, Any]:
    """The settings in a checkpoint, less those that the `given` options make void."""
    given = {name: value for name, value in given.items() if value is not None}
    opened = checkpoint.read(path)
    checkpoint.check_field(path, opened, given.get("model.field"), "--model.field ")
    saved = opened["fieldfit"]
    data = saved["data"] or {"class_path": "datamodules.FileData", "init_args": {}}
    values = [*saved["options"].values(), *data["init_args"].values()]
    if isinstance(guesses := saved["options"].get("parameters"), dict):  # which hold only numbers
        values = [*(value for value in values if value is not guesses), *guesses.values()]
    flat = [item for value in values for item in (value if isinstance(value, list) else [value])]
    # A nested entry could name a class, which the parser would import.
    plain = all(isinstance(item, str | int | float | None) for item in flat)
    require(
        plain and data["class_path"] in DATA,
        f"{path}: this is damaged, or not a fieldfit checkpoint",
    )
    options = dict(data["init_args"])
    if "data.path" in given or ("data.test_path" in given and "path" not in options):
        if "path" not in options:
            system = saved["equations"]["system"]
            states, controls, space = map(
                list, (system["measured"], system["controls"], (system["domain"] or [()])[0])
            )
            options = {"time": "t", "states": states, "controls": controls, "space": space or None}
            options |= {"trajectory": "trajectory", "path": given.get("data.test_path")}
        options = {name: value for name, value in options.items() if name not in OF_ONE_FILE}
        if command != "fit":
            options["split"] = [0, 1, 0] if command == "validate" else [0, 0, 1]
        data = {"class_path": "datamodules.FileData"}
    for one, other in (("time", "dt"), ("dt", "time")):
        if f"data.{one}" in given:
            options.pop(other, None)
    model = {"class_path": f"lightning_modules.{saved['model']}", "init_args": saved["options"]}
    return {"model": model, "data": data | {"init_args": options}}
