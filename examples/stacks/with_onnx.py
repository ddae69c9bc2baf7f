"""An ONNX Runtime session whose weights every process on the node shares.

python with_onnx.py MODEL.onnx

It does not optimise the graph. To have that done, first save an optimised model with
`SessionOptions.optimized_model_filepath`, and give that file.
"""

import sys

import onnx
import onnxruntime as ort

import shmd


def open_shared(path):
    def build():
        return {w.name: onnx.numpy_helper.to_array(w) for w in onnx.load(path).graph.initializer}

    weights = shmd.Client().load(f"onnx/{path}", build, keep=60)
    values = {name: ort.OrtValue.ortvalue_from_numpy(array) for name, array in weights.items()}
    options = ort.SessionOptions()
    for name, value in values.items():
        options.add_initializer(name, value)
    # Pre-packing makes a private copy of each matrix.
    options.add_session_config_entry("session.disable_prepacking", "1")
    # The optimiser may transpose a weight, and then be given ours, which is not transposed.
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    # The session has only pointers, so it must keep the values alive.
    session.shared_values = values
    return session


if __name__ == "__main__":
    print(*(f"{one.name} {one.shape}" for one in open_shared(sys.argv[1]).get_inputs()))
