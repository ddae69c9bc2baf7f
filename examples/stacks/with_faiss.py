"""A FAISS index that every process on the node searches, and none may add to.

python with_faiss.py INDEX.faiss
"""

import sys

import faiss

import shmd


def open_shared(path):
    def build():
        return faiss.serialize_index(faiss.read_index(path))

    data = shmd.Client().load(f"faiss/{path}", build, keep=60)
    index = faiss.read_index(faiss.ZeroCopyIOReader(faiss.swig_ptr(data), data.size))
    # The index has only a pointer, so it must keep the array alive.
    index.referenced_objects = [data]
    return index


if __name__ == "__main__":
    print(f"{open_shared(sys.argv[1]).ntotal:,} vectors")
