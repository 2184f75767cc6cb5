"""The subcommands, as a LightningCLI."""

import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from inspect import signature
from pathlib import Path
from typing import Any

import jsonargparse
import torch
from jsonargparse import Namespace
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities.exceptions import SIGTERMException

from datamodules import FileData, ranks
from datamodules.base import TrajectoryData
from datamodules.cleaning import cleaned, wrapped
from datamodules.errors import InputError, require
from datamodules.generated import GeneratedData
from datamodules.readers.writing import FORMATS, check_output
from lightning_modules import checkpoint, resuming
from lightning_modules.base import FieldModel
from lightning_modules.callbacks.checkpoints import Checkpoints
from lightning_modules.callbacks.progress import Progress, StageLines
from lightning_modules.callbacks.run_folder import RunFolder
from lightning_modules.columns import in_model_order
from lightning_modules.fields.plain import from_plain
from lightning_modules.reporting import bands, figures, outputs, ranges
from lightning_modules.reporting.verdict import ADVICE
from lightning_modules.saved_options import OF_ONE_FILE
from lightning_modules.training import TRAINER, checked, without_hpc_checkpoints


class Parser(LightningArgumentParser):
    def parse_path(self, path: Any, *args: Any, **kwargs: Any) -> Namespace:
        """jsonargparse would read the config in the locale's encoding."""
        text = Path(path).read_text(encoding="utf-8")
        with jsonargparse.Path(path).relative_path_context():
            return self.parse_string(text, Path(path).name, *args, **kwargs)


class Commands(LightningCLI):
    """`given` are the options that are the user's, and not a checkpoint's."""

    model: FieldModel
    datamodule: TrajectoryData

    def __init__(self, args: Sequence[str], given: dict[str, Any]) -> None:
        self._command = args[0]
        self._given = given
        super().__init__(
            FieldModel,
            TrajectoryData,
            subclass_mode_model=True,
            subclass_mode_data=True,
            save_config_callback=None,
            trainer_defaults=TRAINER,
            seed_everything_default=0,
            parser_class=Parser,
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
        if self._command == "fit":
            parser.add_argument("--output", type=str | None, help="A JSON file for the report.")
            parser.add_argument("--plot", type=str | None, help="A picture of the residuals.")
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
            if sys.stdout.isatty():
                callbacks.append(Progress(self.model.schedule))
            else:
                callbacks.append(StageLines(self.model.schedule))
                kwargs["enable_progress_bar"] = False
        self._checkpoints = None
        if self._command == "fit" and not options["fast_dev_run"]:
            run = RunFolder(self._config_text)
            callbacks.append(run)
            if options["enable_checkpointing"] is not False:
                self._checkpoints = Checkpoints(self.model.schedule, run, self._withheld)
                callbacks.append(self._checkpoints)
        if options["logger"] in (None, True):
            kwargs["logger"] = self._logger(options["default_root_dir"])
        try:
            trainer = super().instantiate_trainer(callbacks=callbacks, **kwargs)
        except (ValueError, RuntimeError) as error:
            raise InputError(f"--trainer: {error}") from error
        return without_hpc_checkpoints(checked(trainer))

    def _config_text(self) -> str:
        """Without the files to write, which a rerun from it would replace."""
        options = self.options.clone()
        options["output"] = options["plot"] = None
        return self._parser("fit").dump(options, skip_unset=False)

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
            if isinstance(self.datamodule, FileData):
                self._use_data(in_model_order(self.datamodule, self.model.names, self._trained_on))

    @property
    def _trained_on(self) -> dict[str, Any]:
        """The data options of the checkpoint's fit."""
        return (self._opened["fieldfit"]["data"] or {}).get("init_args", {})

    def _data_with(self, changes: dict[str, Any]) -> tuple[dict[str, Any], TrajectoryData]:
        config = self.options["data"].as_dict()
        config["init_args"] = config.get("init_args", {}) | changes
        data = type(self.datamodule)(**config["init_args"]) if changes else self.datamodule
        return config, data

    def _use_data(self, changes: dict[str, Any], data: TrajectoryData | None = None) -> None:
        self.datamodule = data or self._data_with(changes)[1]
        for name, value in changes.items():
            self.options[f"data.init_args.{name}"] = value

    def _on_the_same_data(self) -> bool:
        """A new path has voided the saved rows and split. They return if the file only moved."""
        voided = {
            name: value
            for name in OF_ONE_FILE
            if (value := self._trained_on.get(name)) is not None
            and f"data.{name}" not in self._given
            and self.options.get(f"data.init_args.{name}") is None
        }
        if voided and isinstance(self.datamodule, FileData):
            config, data = self._data_with(voided)
            with suppress(InputError):  # another file need not have those rows
                if resuming.same_data(self._opened, config, data):
                    self._use_data(voided, data)
                    return True
        return resuming.same_data(self._opened, *self._data_with({}))

    def _resumable(self, path: str | None) -> Path | None:
        """The checkpoint to go on from. Any other has only given the model its start."""
        if path is None:
            return None
        same = self._on_the_same_data()
        unfinished = "optimizer_states" in self._opened
        if same and unfinished:
            return Path(path).absolute()  # Lightning gives "last" and "hpc" meanings of its own
        cause = "was fitted on other data" if unfinished else "holds no fit to resume"
        if best := self._opened["fieldfit"].get("best"):  # an older release was stopped midway
            self.model.restored = from_plain(best)
        self._say(f"{path} {cause}, so a new fit starts from it.")
        return None

    def _output(self, formats: Sequence[str], option: str = "output") -> Path | None:
        if self.options.get(option) is None:
            return None
        path = Path(self.options[option]).expanduser()
        inputs = self.datamodule.inputs() if isinstance(self.datamodule, FileData) else []
        check_output(path, [*inputs, *filter(None, [self.options["ckpt_path"]])], formats)
        return path

    def _say(self, text: str) -> None:
        if self.trainer.is_global_zero:
            print(text)

    def _withheld(self) -> bool:
        """Whether the model has lost all of its runs, or has failed in a fit with no cap."""
        trainer = self.trainer
        capped = trainer.max_epochs not in (None, -1) or trainer.max_steps != -1
        capped |= not self.model.schedule.finished or not self.model.hparams["finish"]
        usual = signature(type(self.model)).parameters  # a saved config gives every option
        capped |= any(self.model.hparams[key] != usual[key].default for key in ("epochs", "steps"))
        free = isinstance(self.datamodule, FileData) and not capped
        return not self.model.schedule.deliverable or (free and bool(self.model.complaint))

    def fit(self, ckpt_path: str | None, **_: Any) -> None:
        require(
            self.trainer.max_epochs != 0 and self.trainer.max_steps != 0,
            "--trainer.max_epochs 0 would fit nothing",
        )
        output = self._output([".json"])
        plot = self._output(figures.FORMATS, "plot")
        resumed = self._resumable(ckpt_path)
        self.model.data_config = resuming.located(self.options["data"].as_dict())
        if not isinstance(self.datamodule, GeneratedData):  # all processes share in generating
            self.datamodule.observed()  # bad input is refused before a run's folder is made
        if self._checkpoints is not None:
            self._checkpoints.fingerprint = resuming.fingerprint(self.datamodule)
        try:
            self.trainer.fit(
                self.model, datamodule=self.datamodule, ckpt_path=resumed, weights_only=True
            )
        except SIGTERMException:  # whose own exit status is 0
            self._say("Stopped by SIGTERM. To go on, give fit this run's last.ckpt as --ckpt_path.")
            raise SystemExit(128 + signal.SIGTERM) from None
        self._say(self.model.summary())
        if output and self.trainer.is_global_zero:
            outputs.write_json(self.model.report, output)
        if plot and self.trainer.is_global_zero:
            figures.save(self.model.exhibits.figures[figures.DIAGNOSIS](), plot)
        if self._withheld():
            kept = self._checkpoints and self._checkpoints.folder / "last.ckpt"
            cause = self.model.complaint or f"None of its validation runs stays finite. {ADVICE}"
            raise InputError(
                f"the fit has failed, so no model is delivered. {cause}"
                + f" Its weights are in {kept}" * bool(kept)
            )
        if self._checkpoints is not None and self._checkpoints.best_path.exists():
            self._say(f"Checkpoint: {self._checkpoints.best_path}")

    def _evaluate(self, **_: Any) -> None:
        output = self._output([".json"])
        plot = self._output(figures.FORMATS, "plot")
        getattr(self.trainer, self._command)(self.model, datamodule=self.datamodule, verbose=False)
        values = {k: int(v) if k.endswith("diverged") else v for k, v in self.model.results.items()}
        values |= {k: v for k, v in self.model.facts.items() if isinstance(v, float)}
        values["processes"] = self.trainer.world_size
        self._say("\n".join(f"{name:<28} {value:.6g}" for name, value in values.items()))
        for note in self.model.notes:
            self._say(f"Note: {note}")
        if output and self.trainer.is_global_zero:
            outputs.write_json(values, output)
        if plot and self.trainer.is_global_zero:
            figures.save(figures.comparison(*self.model.example), plot)

    validate = test = _evaluate

    def predict(self, **_: Any) -> None:
        data = self.datamodule
        output = self._output(FORMATS)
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
        self.model.check_history(data.to_predict)
        parts = self.trainer.predict(self.model, datamodule=data) or []
        shares: list[Any] = ranks.gathered([part for part in parts if part is not None])
        if not self.trainer.is_global_zero:
            return
        predicted = torch.cat([part for share in shares for part in share])
        known, notes = self.model.known(data.to_predict)
        facts = self.model.facts
        shown = wrapped(predicted, self.model.structure.wraps)
        width = level and bands.half_width(self.model.fitted, facts, known, predicted, level)
        extra = {} if width is None else {"_low": shown - width, "_high": shown + width}
        outputs.write_predictions(data, shown, extra, output)
        if plot:
            drawn = cleaned(data.to_predict, self.model.masks, self.model.structure.wraps)[0]
            figures.save(figures.comparison(drawn, predicted, width), plot)
        print(f"Wrote {output}")
        departures = ranges.departures(facts, known, predicted)
        for note in (*notes, *ranges.beyond_range(facts, known.names, departures)):
            print(f"Note: {note}")
        outputs.refuse_diverged(known, predicted)
