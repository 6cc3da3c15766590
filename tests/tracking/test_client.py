from monai_apps.tracking.client import safe_message


def test_a_message_that_is_cut_inside_an_address_keeps_no_password():
    error = ConnectionError("no answer\nfrom http://me:secret@127.0.0.1:5000")
    assert safe_message(error, 31) == "no answer from http://127.0.0.1"
