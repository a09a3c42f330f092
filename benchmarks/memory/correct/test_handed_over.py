import careful
import outbox


def test_another_module_frees():
    for _ in range(100):
        assert outbox.send_message(careful.give_away()) is None
