from monai_apps.tracking.client import safe_message
from monai_apps.tracking.runs import Run


def test_a_message_that_is_cut_inside_an_address_keeps_no_password():
    error = ConnectionError("no answer\nfrom http://me:secret@127.0.0.1:5000")
    assert safe_message(error, 31) == "no answer from http://127.0.0.1"


def test_a_resumed_run_goes_on_although_a_parameter_has_another_name_for_its_value():
    """What release 0.2.0 logged as the recipe braf is now mil, and MLflow refuses to change a parameter."""
    first = Run.start("interrupted")
    first.log(params={"recipe": "braf"})
    first.child("fold0", {"recipe": "braf"})
    with Run.start("interrupted", resume=first.id) as again:
        again.log(params={"recipe": "mil", "task": None})
        child = again.child("fold0", {"recipe": "mil"})
        child.log_steps({1: {"val_auc": 0.5}, 2: {"val_auc": 0.75}})
    parent, fold = (again.client.get_run(run.id) for run in (again, child))
    assert (parent.info.status, parent.data.params) == ("FINISHED", {"recipe": "braf", "task": "None"})
    assert (fold.info.status, fold.data.metrics) == ("FINISHED", {"val_auc": 0.75})
