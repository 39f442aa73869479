import gc


def pytest_collection_finish():
    """The libraries and the collected tests stay alive, so the collector need not keep visiting."""
    gc.freeze()
    gc.set_threshold(50_000)
