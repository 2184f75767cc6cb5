"""The subcommands, as a LightningCLI."""

import os
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from jsonargparse import Namespace
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI, SaveConfigCallback
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities.exceptions import SIGTERMException

from datamodules import FileData, FractionalData, OrdinaryData, PartialData, PolarMotionData, ranks
from datamodules.base import TrajectoryData
from datamodules.errors import InputError, require
from datamodules.generated import GeneratedData
from datamodules.readers.writing import FORMATS, check_output
from lightning_modules import bands, checkpoint, figures, reports
from lightning_modules.base import FieldModel
from lightning_modules.callbacks.checkpoints import Checkpoints
from lightning_modules.callbacks.progress import Progress
from lightning_modules.training import TRAINER, checked

DATA = {
    f"datamodules.{kind.__name__}"
    for kind in (FileData, FractionalData, OrdinaryData, PartialData, PolarMotionData)
}
# Options that describe the training file, and so say nothing about another one.
OF_ONE_FILE = ("rows", "split", "test_path", "context", "axes", "date_format")


def saved_config(path: str, command: str, given: dict[str, str]) -> dict[str, Any]:
    """The settings in a checkpoint, less those that the `given` options make void."""
    opened = checkpoint.read(path)
    checkpoint.check_field(path, opened, given.get("model.field"), "--model.field ")
    saved = opened["fieldfit"]
    data = saved["data"] or {"class_path": "datamodules.FileData", "init_args": {}}
    values = [*saved["options"].values(), *data["init_args"].values()]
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
            states, controls, space = saved["spec"]["names"]
            options = {"time": "t", "states": states, "controls": controls, "space": space or None}
            options |= {"trajectory": "trajectory", "path": given.get("data.test_path")}
        if command != "fit":
            options = {
                name: value for name, value in options.items() if name not in OF_ONE_FILE[:4]
            }
            options["split"] = [0, 1, 0] if command == "validate" else [0, 0, 1]
        data = {"class_path": "datamodules.FileData"}
    for one, other in (("time", "dt"), ("dt", "time")):
        if f"data.{one}" in given:
            options.pop(other, None)
    model = {"class_path": f"lightning_modules.{saved['model']}", "init_args": saved["options"]}
    return {"model": model, "data": data | {"init_args": options}}


class Commands(LightningCLI):
    model: FieldModel
    datamodule: TrajectoryData

    def __init__(self, args: Sequence[str]) -> None:
        self._command = args[0]
        super().__init__(
            FieldModel,
            TrajectoryData,
            subclass_mode_model=True,
            subclass_mode_data=True,
            save_config_callback=SaveConfigCallback if args[0] == "fit" else None,
            save_config_kwargs={"overwrite": True},
            trainer_defaults=TRAINER,
            seed_everything_default=0,
            parser_kwargs={
                "prog": "fieldfit",
                "exit_on_error": False,
                args[0]: {"exit_on_error": False},
            },
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            args=list(args),
        )

    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        hidden = {"weights_only", "verbose", "return_predictions"}
        return {self._command: LightningCLI.subcommands()[self._command] | hidden}

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        if self._command in ("validate", "test"):
            parser.add_argument("--output", type=str | None, help="A JSON file for the metrics.")
        if self._command in ("test", "predict"):
            parser.add_argument(
                "--plot", type=str | None, help="A picture of the first trajectories."
            )
        if self._command == "predict":
            parser.add_argument(
                "--output",
                type=str,
                required=True,
                help="The filled file. Its extension sets its format.",
            )
            parser.add_argument(
                "--interval",
                type=float | None,
                help="Add bands that hold this share of new samples, such as 0.9.",
            )
            parser.add_argument(
                "--horizon", type=float | str | None, help="Go on this long past the file's end."
            )

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.config = parser.parse_args(args)

    @property
    def options(self) -> Namespace:
        return self.config[self._command]

    def instantiate_trainer(self, **kwargs: Any) -> Any:
        options = self.config_init[self._command]["trainer"]
        callbacks = options["callbacks"] or []
        callbacks = callbacks if isinstance(callbacks, list) else [callbacks]
        if options["enable_progress_bar"] is not False and not any(
            isinstance(c, ProgressBar) for c in callbacks
        ):
            callbacks.append(Progress(self.model.schedule))
        self._checkpoints = None
        if (
            self._command == "fit"
            and options["enable_checkpointing"] is not False
            and not options["fast_dev_run"]
        ):
            self._checkpoints = Checkpoints(self.model)
            callbacks.append(self._checkpoints)
        if options["logger"] in (None, True):
            kwargs["logger"] = self._logger(options["default_root_dir"])
        try:
            trainer = super().instantiate_trainer(callbacks=callbacks, **kwargs)
        except (ValueError, RuntimeError) as error:
            raise InputError(f"--trainer: {error}") from error
        return checked(trainer)

    def _logger(self, root: str | None) -> TensorBoardLogger | bool:
        """A new run for a fit. A test joins the run that its checkpoint is from, if it is there."""
        if self._command == "fit" or (root is not None and self._command != "predict"):
            return TensorBoardLogger(root or Path.cwd(), default_hp_metric=False)
        run = Path(self.options["ckpt_path"]).resolve().parent.parent
        if (
            self._command == "test"
            and run.parent.name == "lightning_logs"
            and os.access(run, os.W_OK)
        ):
            return TensorBoardLogger(run.parent.parent, version=run.name, default_hp_metric=False)
        return False

    def after_instantiate_classes(self) -> None:
        if path := self.options["ckpt_path"]:
            self._opened = checkpoint.read(path)
            checkpoint.restore(self.model, path, self._opened)

    def _output(self, formats: Sequence[str], option: str = "output") -> Path | None:
        if self.options.get(option) is None:
            return None
        path = Path(self.options[option]).expanduser()
        inputs = self.datamodule.inputs() if isinstance(self.datamodule, FileData) else []
        check_output(path, [*inputs, self.options["ckpt_path"]], formats)
        return path

    def _say(self, text: str) -> None:
        if self.trainer.is_global_zero:
            print(text)

    def fit(self, ckpt_path: str | None, **_: Any) -> None:
        require(
            ckpt_path is None or "optimizer_states" in self._opened,
            f"{ckpt_path} is a delivered model; resume from the last.ckpt beside it",
        )
        data = self.options["data"].as_dict()
        for name in ("path", "test_path"):
            if paths := data["init_args"].get(name):
                located = [
                    str(Path(p).expanduser().absolute())
                    for p in ([paths] if isinstance(paths, str) else paths)
                ]
                data["init_args"][name] = located[0] if isinstance(paths, str) else located
        self.model.data_config = {key: data[key] for key in ("class_path", "init_args")}
        require(
            self.trainer.max_epochs != 0 and self.trainer.max_steps != 0,
            "--trainer.max_epochs 0 would fit nothing",
        )
        if not isinstance(self.datamodule, GeneratedData):  # all processes share in generating
            self.datamodule.observed()  # bad input is refused before a run's folder is made
        try:
            self.trainer.fit(
                self.model, datamodule=self.datamodule, ckpt_path=ckpt_path, weights_only=True
            )
        except SIGTERMException:  # whose own exit status is 0
            self._say("Stopped by SIGTERM. To go on, give fit this run's last.ckpt as --ckpt_path.")
            raise SystemExit(128 + signal.SIGTERM) from None
        saved = self._checkpoints is not None and self._checkpoints.best_path.exists()
        self._say(
            reports.fit_summary(
                self.model, self._checkpoints.best_path if self._checkpoints and saved else None
            )
        )

    def _evaluate(self, **_: Any) -> None:
        output, plot = self._output([".json"]), self._output(figures.FORMATS, "plot")
        getattr(self.trainer, self._command)(self.model, datamodule=self.datamodule, verbose=False)
        values = reports.metrics(self.model, self.trainer.world_size)
        self._say("\n".join(f"{name:<28} {value:.6g}" for name, value in values.items()))
        if output and self.trainer.is_global_zero:
            reports.write_metrics(values, output)
        if plot and self.trainer.is_global_zero:
            figures.save(figures.comparison(*self.model.example), plot)

    validate = test = _evaluate

    def predict(self, **_: Any) -> None:
        data, output = self.datamodule, self._output(FORMATS)
        if not isinstance(data, FileData) or output is None:
            raise InputError("name the file to fill with --data.path")
        plot = self._output(figures.FORMATS, "plot")
        data.horizon = self.options["horizon"]
        require(
            data.horizon is None or not self.model.names.controls,
            "--horizon cannot supply the controls; add rows with the future controls and empty "
            "states instead",
        )
        level = self.options["interval"]
        require(level is None or 0 < level < 1, f"--interval must be between 0 and 1, not {level}")
        require(
            level is None or "errors" in self.model.facts,
            "--interval needs the best.ckpt of a finished fit",
        )
        trajectories = data.to_predict
        self.model.check_history(trajectories)
        parts = [
            part
            for part in self.trainer.predict(self.model, datamodule=data) or []
            if part is not None
        ]
        shares: list[Any] = ranks.gathered(parts)
        if not self.trainer.is_global_zero:
            return
        predicted = torch.cat([part for share in shares for part in share])
        extra, width = {}, None
        if level is not None:
            width = bands.half_width(self.model, trajectories, predicted, level)
            extra = {"_low": predicted - width, "_high": predicted + width}
        reports.write_predictions(data, predicted, extra, output)
        if plot:
            figures.save(figures.comparison(trajectories, predicted, width), plot)
        print(
            "\n".join(
                [f"Wrote {output}", *reports.beyond_range(self.model, trajectories, predicted)]
            )
        )
        reports.refuse_diverged(trajectories, predicted)
