"""Runs source text as a notebook runs a cell, and compares shmd's result with the plain code's."""

import codecs
import os
import sys
import textwrap
import uuid
import warnings

import shmd

PRELUDE = """
import argparse, collections, dataclasses, enum, functools, glob, json, logging, os, random, re
import subprocess, sys, threading, types
from pathlib import Path
import numpy as np, torch
"""


def run_cell(source, **variables):
    scope = {"__name__": "__main__", **variables}
    exec(PRELUDE + textwrap.dedent(source), scope)
    return scope


def register(source):
    """Runs a cell in the real `__main__`. Its `entry` is then `codecs.lookup_error("n")`."""
    scope = vars(sys.modules["__main__"])
    exec(compile(PRELUDE + textwrap.dedent(source), "<cell>", "exec"), scope)
    codecs.register_error("n", scope["entry"])


def load(me, name, source, variables, **options):
    """The cell defines `make`. Returns which build this was, its warnings, and what it gave."""
    make = run_cell(source, **variables)["make"]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        value, build = me.client.load(name, lambda: (make(), uuid.uuid4().hex), **options)
    vars(me).setdefault("held", []).append(value)
    stale = [str(one.message) for one in caught if one.category is shmd.StaleWarning]
    return build, " ".join(stale), repr(value)


def plain(source, variables):
    return repr(run_cell(source, **variables)["make"]())


def replace(path, content):
    """As rsync does: a new file that has the old one's size, perhaps, and its time."""
    old, new = os.stat(path), f"{path}.new"
    with open(new, "wb") as file:
        file.write(content)
    os.utime(new, ns=(old.st_atime_ns, old.st_mtime_ns))
    os.replace(new, path)
