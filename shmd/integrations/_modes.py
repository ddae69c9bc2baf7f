"""Which runs of transformers and accelerate shmd takes the checkpoints of."""

from typing import Any

from packaging.version import Version

from shmd_client.checkpoints.files import warn_once

# The oldest release of each that has been tested. Those of a later major version are not known.
_OLDEST = {"transformers": (5, 20), "accelerate": (1, 15)}
# In these, rank 0 has the whole state.
_MODES = ("NO", "MULTI_CPU", "MULTI_GPU")


def is_known(library: Any, accelerator: Any, modes: dict[str, object]) -> bool:
    """Says so once if it is not. `modes` has the library's own, and whether each is in use."""
    release, oldest = Version(library.__version__).release, _OLDEST[library.__name__]
    mode, mesh = accelerator.distributed_type.value, getattr(accelerator, "torch_device_mesh", None)
    unknown = {
        f"{library.__name__} {library.__version__}": not oldest <= release < (oldest[0] + 1,),
        mode: mode not in _MODES,
        accelerator.device.type: accelerator.device.type not in ("cpu", "cuda"),
        "a sharded model": mesh is not None and set(mesh.mesh_dim_names) != {"dp_replicate"},
        **modes,
    }
    if what := next(filter(unknown.get, unknown), None):
        warn_once(f"shmd does not know {what}")
    return not what
