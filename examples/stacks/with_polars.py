"""A polars frame whose columns every process on the node shares.

python with_polars.py TABLE.parquet
"""

import sys

import polars as pl

import shmd


def open_shared(path):
    def build():
        # This level has polars' own layout of strings, so no process has to convert them.
        return pl.read_parquet(path).to_arrow(compat_level=pl.CompatLevel.newest())

    return pl.from_arrow(shmd.Client().load(f"polars/{path}", build, keep=60), rechunk=False)


if __name__ == "__main__":
    print(open_shared(sys.argv[1]))
