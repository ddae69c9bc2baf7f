"""An Accelerator whose `save_state` goes to shared memory, and to disk behind."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import accelerate
import numpy as np
import torch

from shmd.integrations._modes import is_known
from shmd_client.checkpoints import folders, meeting, readers

__all__ = ["Accelerator"]

if TYPE_CHECKING:
    _Base = Any
else:
    _Base = accelerate.Accelerator


class Accelerator(_Base):  # type: ignore[misc]
    """accelerate's `Accelerator`, with the same arguments and the same folders of state."""

    _is_first = True

    def __init__(self, *args: Any, **options: Any) -> None:
        folders.finish_earlier_jobs()
        super().__init__(*args, **options)
        if self.num_processes > 1 and self._saves_behind():
            if self.is_main_process:
                meeting.offer()
            # No rank may look for the last state while another node is still finishing it.
            if Accelerator._is_first:
                self.wait_for_everyone()
        Accelerator._is_first = False

    def save_state(self, output_dir: Any = None, *args: Any, **options: Any) -> Any:
        """As accelerate's own, but it returns once the tensors are in shared memory.

        Another process writes the folder, which appears whole. This process waits for that if it
        uses the folder, starts a program, or ends. Hooks are given a temporary path with the same
        name. A write that failed raises `CheckpointError` from the next save, `load_state`,
        `wait_for_saves` or `end_training`.
        """
        config, saving = self.project_configuration, folders.shared().saving
        automatic, project = config.automatic_checkpoint_naming, config.project_dir
        given = readers.real_path(project if automatic else output_dir)
        if not (given and self._saves_behind()):
            return super().save_state(output_dir, *args, **options)
        ranks = self.process_index, self.num_processes
        if not automatic:
            place, name = os.path.split(given)
            with saving(place, name, *ranks, rotates=False) as staged:
                super().save_state(os.path.join(staged, name), *args, **options)
            return Path(output_dir)
        name = f"checkpoints/checkpoint_{self.save_iteration}"
        try:
            with saving(project, name, *ranks, rotates=True) as config.project_dir:
                super().save_state(output_dir, *args, **options)
        finally:
            config.project_dir = project
        return Path(project, name)

    def load_state(self, input_dir: Any = None, *args: Any, **options: Any) -> Any:
        """As accelerate's own. It reads from memory whichever files are still there."""
        if not self._saves_behind():
            return super().load_state(input_dir, *args, **options)
        place = self.project_dir
        if input_dir is not None:
            place = os.path.dirname(readers.real_path(os.path.expanduser(input_dir)))
        # Before NumPy 1.25, accelerate silently skips its file of generators without this.
        readable = torch.serialization.safe_globals([type(np.dtype(np.uint32))])
        with readable, folders.shared().loading(place, self.process_index, self.num_processes):
            return super().load_state(input_dir, *args, **options)

    def wait_for_saves(self) -> None:
        """Wait until every state is on disk, as before telling another process to read one."""
        folders.shared().wait()

    def end_training(self) -> None:
        """As accelerate's own, once every state is on disk."""
        folders.shared().close()
        super().end_training()

    def _saves_behind(self) -> bool:
        each_node = self.project_configuration.save_on_each_node and self.num_processes > 1
        return is_known(accelerate, self, {"save_on_each_node": each_node})


folders.finish_earlier_jobs()
