import outbox
import owners


def test_discard_after_sending():
    message = owners.new_message()
    outbox.send_message(message)
    owners.discard_message(message)
