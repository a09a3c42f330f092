import owners


def test_batch():
    owners.run_batch()


def test_cancel():
    owners.start_job()
    owners.cancel_job()
    owners.finish_job()


def test_unrelated():
    assert sorted("cab") == list("abc")


def test_later_batch():
    owners.run_batch()
