"""shmd.RandomState"""

import random
from typing import Any

import numpy as np
import torch


class RandomState:
    """For a checkpoint's state: the global generators of Python, NumPy, torch and this rank's GPU.

    Each rank gets its own back. A rank that the saved job did not have keeps its generators, except
    those on which all of that job's ranks agreed. Put it last in the state, so that it also undoes
    the draws that other objects make as they load.
    """

    def state_dict(self) -> dict[str, Any]:
        """The generators as they are now. It does not start CUDA."""
        state = {
            "python": random.getstate(),
            # Ranks compare a tuple as a whole, and a dict by its values.
            "numpy": tuple(np.random.get_state(legacy=False).items()),
            "torch": torch.get_rng_state(),
        }
        if torch.cuda.is_initialized():
            state["cuda"] = torch.cuda.get_rng_state()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Set the generators to what `state_dict` gave. With no GPU, the GPU's is left out."""
        random.setstate(state["python"])
        np.random.set_state(dict(state["numpy"]))
        torch.set_rng_state(state["torch"])
        if "cuda" in state and torch.cuda.is_available():
            torch.cuda.set_rng_state(state["cuda"])

    def __repr__(self) -> str:
        return "shmd.RandomState()"
