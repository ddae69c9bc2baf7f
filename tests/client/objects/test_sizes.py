"""Ten times the tensors or records cost ten times the steps and bytes."""

import torch

from tests.harness.steps import lines_run


def assert_tenfold(client, use):
    def costs(count):
        lines = lines_run(lambda: use(str(count), count))
        (size,) = (info.nbytes for info in client.list() if info.name.endswith(f"/{count}"))
        client.remove(str(count))
        return lines, size

    costs(2)
    for few, many in zip(costs(100), costs(1000), strict=True):
        assert 5 * few < many <= 10.5 * few


def test_a_model(client):
    def use(name, count):
        model = torch.nn.ParameterList(torch.ones(16) for _ in range(count))
        client.share(model)
        for _ in range(2):
            client.load(name, lambda: model, keep=60)

    assert_tenfold(client, use)


def test_records(client):
    def use(name, count):
        items = [{"id": number, "box": torch.ones(4)} for number in range(count)]
        assert len(list(client.records(name, lambda: items, keep=60))) == count

    assert_tenfold(client, use)
