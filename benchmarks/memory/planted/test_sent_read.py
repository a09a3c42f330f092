import outbox
import owners


def test_read_after_sending():
    message = owners.new_message()
    outbox.send_message(message)
    assert owners.first_letter(message) == ord("h")
