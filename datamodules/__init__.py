"""Where trajectories come from: generated systems and users' files."""

from datamodules.errors import InputError
from datamodules.file import FileData
from datamodules.fractional import FractionalData
from datamodules.memory import ArrayData
from datamodules.ordinary import OrdinaryData
from datamodules.partial import PartialData
from datamodules.polar import PolarMotionData
from datamodules.trajectories import Trajectories

__all__ = [
    "ArrayData",
    "FileData",
    "FractionalData",
    "InputError",
    "OrdinaryData",
    "PartialData",
    "PolarMotionData",
    "Trajectories",
]
