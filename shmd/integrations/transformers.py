"""A Trainer whose checkpoints go to shared memory, and to disk behind."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
import transformers
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from shmd.integrations._modes import is_known
from shmd_client.checkpoints import folders, readers

__all__ = ["Trainer"]

_LOADED_SHARDED = "is_distributed_loading_by_transformers"

if TYPE_CHECKING:
    _Base = Any
else:
    _Base = transformers.Trainer


class Trainer(_Base):  # type: ignore[misc]
    """transformers' `Trainer`, with the same arguments and the same `checkpoint-N` folders.

    A save returns once its tensors are in shared memory. Another process writes the folder, which
    appears whole, and then deletes those that `save_total_limit` drops. `train` returns once all
    are on disk. A write that failed raises `CheckpointError` from the next save, or from `train`.

    For another subclass, put that first: `class Mine(trl.SFTTrainer, Trainer)`.
    """

    _is_first_step = False

    def __init__(self, *args: Any, **options: Any) -> None:
        folders.finish_earlier_jobs()
        super().__init__(*args, **options)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **options: Any) -> Any:
        """As transformers' own. It resumes from memory if the checkpoint is still there."""
        if not self._saves_behind():
            return super().train(resume_from_checkpoint, *args, **options)
        self._is_first_step = True
        with folders.shared().loading(self.args.output_dir, *self._rank_and_ranks()):
            return super().train(
                self._newest_of_all_ranks(resume_from_checkpoint), *args, **options
            )

    def _newest_of_all_ranks(self, mine: Any) -> Any:
        """One node may finish a dead job's folder after another has looked for the last one.

        Once this has returned every node has finished, so `True` then finds the same everywhere.
        """
        if self.args.world_size == 1:
            return mine
        prefix = os.path.join(readers.real_path(self.args.output_dir), f"{PREFIX_CHECKPOINT_DIR}-")
        named = re.fullmatch(rf"{re.escape(prefix)}(\d+)", readers.real_path(mine))
        step, steps = int(named[1]) if named else -1, [-1] * self.args.world_size
        torch.distributed.all_gather_object(steps, step)
        return f"{prefix}{max(steps)}" if max(steps) > step and (named or not mine) else mine

    def _maybe_log_save_evaluate(self, *args: Any, **options: Any) -> Any:
        """The stock code calls it after each step."""
        if self._is_first_step and self.args.should_save and self.args.save_strategy != "no":
            self._expect_saves()
        self._is_first_step = False
        return super()._maybe_log_save_evaluate(*args, **options)

    def _expect_saves(self) -> None:
        """New pages take longer than the copy, and only now is the optimizer's size known."""
        only_adapters = hasattr(self.model, "peft_config")
        weights = [p for p in self.model.parameters() if p.requires_grad or not only_adapters]
        states = [] if self.args.save_only_model else getattr(self.optimizer, "state", {}).values()
        values = (value for state in states if isinstance(state, dict) for value in state.values())
        folders.shared().expect([weights, list(filter(torch.is_tensor, values))])

    def _save_checkpoint(self, model: Any, trial: Any, *args: Any, **options: Any) -> None:
        if not self._saves_behind():
            super()._save_checkpoint(model, trial, *args, **options)
            return
        place, state = self._get_output_dir(trial=trial), self.state
        name, pushes = f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}", list[str]()
        rotates = bool(self.args.save_total_limit or state.best_global_step)
        with folders.shared().saving(place, name, *self._rank_and_ranks(), rotates) as staged:
            with self._sent_to(place, staged, pushes):
                super()._save_checkpoint(model, trial, *args, **options)
            if state.best_model_checkpoint and self.args.should_save:
                with contextlib.suppress(FileNotFoundError):  # the limit has dropped this one
                    state.save_to_json(os.path.join(staged, name, TRAINER_STATE_NAME))
        if pushes:
            self._push_from_checkpoint(os.path.join(place, name))
        # These may tell another process of the folder. transformers' own only read it themselves.
        homes = (getattr(c.on_save, "__module__", "") for c in self.callback_handler.callbacks)
        if not all(str(home).startswith("transformers.") for home in homes):
            folders.shared().wait()

    def _finalize_training(self, *args: Any, **options: Any) -> Any:
        if self._saves_behind():
            folders.shared().close()
        return super()._finalize_training(*args, **options)

    @contextlib.contextmanager
    def _sent_to(self, place: str, staged: str, pushes: list[str]) -> Iterator[None]:
        """The stock code takes `staged` for `place`, and only notes what it would upload."""

        def move_best(old: str, new: str) -> None:
            best = self.state.best_model_checkpoint
            if best and best == os.path.join(old, name := os.path.basename(best)):
                self.state.best_model_checkpoint = os.path.join(new, name)

        # On the instance, so that they come before those of any subclass.
        ours = {"_get_output_dir": lambda trial: staged, "_push_from_checkpoint": pushes.append}
        theirs = {name: vars(self)[name] for name in ours.keys() & vars(self).keys()}
        self.__dict__.update(ours)
        move_best(place, staged)
        try:
            yield
        finally:
            move_best(staged, place)
            for name in ours:
                delattr(self, name)
            self.__dict__.update(theirs)

    def _rank_and_ranks(self) -> tuple[int, int]:
        return self.args.process_index, self.args.world_size

    def _saves_behind(self) -> bool:
        modes = {
            "XLA": transformers.is_torch_xla_available(),
            "SageMaker": transformers.utils.is_sagemaker_mp_enabled(),
            "FSDP": self.is_fsdp_enabled,
            "DeepSpeed": self.is_deepspeed_enabled,
            "a model sharded by transformers": getattr(self, _LOADED_SHARDED, False),
            "save_on_each_node": self.args.save_on_each_node and self.args.world_size > 1,
        }
        return is_known(transformers, self.accelerator, modes)


folders.finish_earlier_jobs()
