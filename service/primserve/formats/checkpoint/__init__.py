"""Reads Hugging Face checkpoints, and what a model's folder says about its task."""

from primserve.formats.checkpoint.families import FAMILIES
from primserve.formats.checkpoint.outputs import add_task_outputs
from primserve.formats.checkpoint.reader import list_ops, read
from primserve.formats.checkpoint.saving import check_output, save_model
from primserve.formats.checkpoint.task import TaskSpec, is_of_a_known_family, read_task
from primserve.formats.folders import TASK_FILES, WEIGHT_FILES

__all__ = [
    "FAMILIES",
    "TASK_FILES",
    "WEIGHT_FILES",
    "TaskSpec",
    "add_task_outputs",
    "check_output",
    "is_of_a_known_family",
    "list_ops",
    "read",
    "read_task",
    "save_model",
]
