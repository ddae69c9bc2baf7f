"""JAX arrays on the CPU, which every process on the node shares.

python with_jax.py PARAMETERS.npz
"""

import sys

import jax
import numpy as np

import shmd


def open_shared(path):
    def build():
        with np.load(path) as file:
            return dict(file)  # or jax.device_get(parameters), for any tree

    return jax.device_put(shmd.Client().load(f"jax/{path}", build, keep=60))


if __name__ == "__main__":
    print(jax.tree.map(jax.numpy.shape, open_shared(sys.argv[1])))
