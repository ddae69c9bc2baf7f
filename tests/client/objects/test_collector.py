import gc

from shmd_client.process.collector import without_collection


def test_the_collector_stays_on_when_one_threads_pause_ends_as_anothers_begins(monkeypatch):
    def the_other_ends_just_after():
        monkeypatch.undo()
        was = gc.isenabled()
        gc.enable()
        return was

    gc.disable()
    monkeypatch.setattr(gc, "isenabled", the_other_ends_just_after)
    try:
        without_collection(int)
        assert gc.isenabled()
    finally:
        gc.enable()
