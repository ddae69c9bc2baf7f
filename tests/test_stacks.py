"""The programs of docs/stacks.md. One process makes the copy, and another must share it."""

import ctypes
import gc
import json
import re
import runpy
import sys
import textwrap

import numpy as np
import pytest
import torch

import shmd
from tests.harness.memory import memory_of
from tests.harness.needs import need_library
from tests.harness.programs import EXAMPLES, ROOT, run
from tests.harness.weights import bits_of

pytestmark = pytest.mark.integration

MIB = 1 << 20


def example(stack):
    return str(EXAMPLES / f"stacks/with_{stack}.py")


def own_memory():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return memory_of()["Anonymous"]


def noise(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


@pytest.fixture
def compare(daemon, rank, tmp_path):
    """`write(path, scale)` makes a file of 32 MiB or more for the scale 64."""

    def measure(me, stack, small, path, open_plain, use):
        open_shared = runpy.run_path(example(stack))["open_shared"]
        use(open_shared(small))  # so that imports and threads are not counted
        me.client.remove(f"{stack}/{small}")
        before = own_memory()
        me.shared = open_shared(path)
        between = own_memory()
        me.plain = open_plain(path)
        return between - before, own_memory() - between

    def compare(stack, name, write, open_plain, use):
        reader = rank(daemon)
        small, path = str(tmp_path / f"small-{name}"), str(tmp_path / name)
        rank(daemon).run(lambda me: (write(small, 1), write(path, 64)))
        run([sys.executable, example(stack), path], daemon.env)
        (made,) = daemon.client().list()
        shared, plain = reader.run(measure, stack, small, path, open_plain, use)
        assert shared < made.nbytes / 10 and plain > made.nbytes * 0.8 > 25 * MIB
        held = [(info.id, info.holders) for info in daemon.client().list() if not info.removed]
        assert held == [(made.id, [reader.pid])]
        # From here on, only the library's object keeps the memory.
        daemon.client().remove(made.name)
        results = reader.run(lambda me: (use(vars(me).pop("shared")), use(me.plain)))
        reader.run(lambda me: gc.collect())
        daemon.wait_until_empty()
        return results

    return compare


def test_jax(compare):
    need_library("jax")

    def write(path, scale):
        np.savez(path, odd=noise(7), w=noise(scale * 128, 1024), b=noise(1024))

    def open_plain(path):
        import jax.numpy as jnp

        return {name: jnp.array(a).block_until_ready() for name, a in np.load(path).items()}

    def use(tree):
        import jax

        return np.array(jax.jit(lambda t: t["w"] @ t["b"] + t["odd"].sum())(tree))

    np.testing.assert_array_equal(*compare("jax", "tree.npz", write, open_plain, use))


def test_polars(compare):
    need_library("polars")

    def write(path, scale):
        import polars as pl

        pl.DataFrame({"id": np.arange(scale * 10_000)}).with_columns(
            text=pl.format("more than twelve bytes, {}", "id"),
            gaps=pl.when(pl.col("id") % 3 > 0).then(pl.col("id") / 7),
            pair=pl.concat_list("id", "id"),
        ).write_parquet(path, row_group_size=100_000)

    def open_plain(path):
        import polars as pl

        return pl.read_parquet(path)

    def use(frame):
        return str(frame.schema), frame.hash_rows().to_numpy()

    np.testing.assert_equal(*compare("polars", "table.parquet", write, open_plain, use))


@pytest.mark.parametrize("kind", ["Flat", "IVF4,Flat"])
def test_faiss(compare, kind):
    need_library("faiss")

    def write(path, scale):
        import faiss

        index = faiss.index_factory(512, kind)
        index.train(noise(256, 512))
        index.add(noise(scale * 256, 512))
        faiss.write_index(index, path)

    def open_plain(path):
        import faiss

        return faiss.read_index(path)

    def use(index):
        return index.search(noise(3, 512), 5)

    np.testing.assert_equal(*compare("faiss", "index.faiss", write, open_plain, use))


def test_onnx_runtime(compare):
    need_library("onnx", "onnxruntime")

    def write(path, scale):
        import onnx
        from onnx.helper import make_graph, make_node, make_opsetid, make_tensor_value_info

        # The optimiser would drop both transposes, and transpose `square` instead.
        nodes = [
            make_node("Transpose", ["x"], ["a"], perm=[1, 0]),
            make_node("Add", ["a", "square"], ["b"]),
            make_node("Transpose", ["b"], ["c"], perm=[1, 0]),
            make_node("Flatten", ["c"], ["d"], axis=0),
            make_node("MatMul", ["d", "matrix"], ["y"]),
        ]
        weights = {"square": noise(32, 32), "matrix": noise(1024, scale * 128)}
        x = make_tensor_value_info("x", onnx.TensorProto.FLOAT, [32, 32])
        y = make_tensor_value_info("y", onnx.TensorProto.FLOAT, [1, scale * 128])
        stored = [onnx.numpy_helper.from_array(array, name) for name, array in weights.items()]
        graph, opsets = make_graph(nodes, "test", [x], [y], stored), [make_opsetid("", 17)]
        onnx.save(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=9), path)

    def open_plain(path):
        import onnxruntime

        return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def use(session):
        return session.run(None, {"x": np.ones((32, 32), np.float32)})[0]

    # Without pre-packing, another kernel adds the same products in another order.
    shared, plain = compare("onnx", "model.onnx", write, open_plain, use)
    np.testing.assert_allclose(shared, plain, atol=1e-3)


def test_transformers(start_daemon, rank, tmp_path):
    import huggingface_hub
    import transformers
    from safetensors.torch import load_file, save_file

    sizes = {"vocab_size": 999, "hidden_size": 48, "intermediate_size": 96}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4}
    # Shards, tied weights, a rotary buffer that is in no file, and settings for generate.
    llama = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**sizes, tie_word_embeddings=True)
    )
    llama.generation_config.repetition_penalty = 1.5
    llama.save_pretrained(tmp_path / "llama", max_shard_size="100KB")
    # Keys as the first BERTs have them.
    bert = transformers.BertForMaskedLM(transformers.BertConfig(**sizes))
    torch.nn.init.normal_(bert.bert.embeddings.LayerNorm.weight)
    bert.save_pretrained(tmp_path / "bert")
    stored = load_file(file := tmp_path / "bert/model.safetensors")
    save_file({k.replace("Norm.weight", "Norm.gamma"): t.clone() for k, t in stored.items()}, file)
    # Settings for generate in config.json, as the first models have them.
    llama.save_pretrained(tmp_path / "old")
    (tmp_path / "old/generation_config.json").unlink()
    settings = json.loads((file := tmp_path / "old/config.json").read_text())
    file.write_text(json.dumps(settings | {"no_repeat_ngram_size": 1}))
    t5 = transformers.T5Config(vocab_size=99, d_model=8, d_ff=8, d_kv=2, num_layers=1)
    transformers.T5ForConditionalGeneration(t5).save_pretrained(tmp_path / "t5")
    patterns = ["config.json", "generation_config.json", "model.safetensors"]
    folders = [huggingface_hub.snapshot_download("distilbert/distilgpt2", allow_patterns=patterns)]
    folders += [str(tmp_path / name) for name in ("llama", "bert", "old")]

    def check(me):
        open_shared = runpy.run_path(example("transformers"))["open_shared"]
        tokens = torch.tensor([[5, 17, 300, 42]])
        for folder in folders:
            model = open_shared(folder)
            plain = type(model).from_pretrained(folder, dtype=torch.bfloat16)
            assert torch.equal(model(tokens).logits, plain(tokens).logits), folder
            if model.can_generate():
                texts = [one.generate(tokens, max_new_tokens=8) for one in (model, plain)]
                assert torch.equal(*texts), folder
                assert model.generation_config == plain.generation_config, folder
            assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
            # transformers copies the bias of a tied output layer.
            bias = model.get_output_embeddings().bias
            assert shmd.private_bytes([p for p in model.parameters() if p is not bias]) == 0, folder
        model = open_shared(folder := str(tmp_path / "t5"), torch.float16)
        plain = type(model).from_pretrained(folder, dtype=torch.float16)
        assert {p.dtype for p in plain.parameters()} == {torch.float16, torch.float32}
        assert bits_of(model.state_dict()) == bits_of(plain.state_dict())
        assert shmd.private_bytes(list(model.parameters())) == 0

    daemon = start_daemon()
    for folder in folders:
        daemon.client().weights(folder, dtype=torch.bfloat16, keep=600)
    made = {info.id for info in daemon.client().list()}
    reader = rank(daemon)
    reader.run(check)
    assert len({info.id for info in daemon.client().list()} - made) == 2  # T5's

    def as_a_program(me):
        sys.argv[1:] = folders[:1]
        return runpy.run_path(example("transformers"), run_name="__main__")["model"].dtype

    assert reader.run(as_a_program) is torch.bfloat16


def test_the_guide_quotes_the_examples():
    programs = "".join(path.read_text() for path in (EXAMPLES / "stacks").glob("*.py"))
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/stacks.md").read_text(), re.DOTALL)
    assert blocks and [b for b in blocks if textwrap.indent(b, "    ") not in programs] == []
