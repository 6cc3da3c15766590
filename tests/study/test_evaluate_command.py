import pandas as pd
import pytest

from builders import feature, rectangle, tissue, write_qupath, write_slide
from monai_apps.evaluation.metrics import read_metrics

MANIFEST = """slide,patient,braf,site
a1,a,mutant,north
a2,a,mutant,north
b,b,mutant,north
c,c,mutant,south
d,d,WT,south
e,e,WT,south
f,f,WT,south
g,g,WT,south
h,h,mutant,south
i,i,WT,south
"""
PREDICTIONS = """slide_id,status,probability
a1,ok,0.9
a2,ok,0.3
b,ok,0.8
c,ok,0.4
d,ok,0.1
e,ok,0.2
f,ok,0.55
g,no_call,
h,failed,
"""


@pytest.fixture
def evaluate(melapath, tmp_path):
    def run(predictions=PREDICTIONS, manifest=MANIFEST):
        (tmp_path / "p.csv").write_text(predictions)
        (tmp_path / "m.csv").write_text(manifest)
        return melapath("evaluate", tmp_path / "p.csv", "--manifest", tmp_path / "m.csv", "--out", tmp_path / "out")

    return run


def test_figures_worked_out_by_hand_with_the_gaps_beside_them(evaluate, tmp_path):
    result = evaluate()
    assert result.status == 0 and "1 no call, 1 failed, 1 not predicted" in result.out
    metrics = read_metrics(tmp_path / "out/metrics.csv").set_index(["level", "site"])
    assert metrics.auc["slide", ""] == pytest.approx(10 / 12)
    patients = metrics.loc["patient", ""]
    assert patients[["n", "auc", "sensitivity", "specificity"]].tolist() == pytest.approx([6, 8 / 9, 2 / 3, 2 / 3])
    assert patients.auc_low < 8 / 9 < patients.auc_high
    assert patients[["no_call", "failed", "missing"]].tolist() == [1, 1, 1]
    assert "only one class (mutant)" in metrics.note["patient", "north"]
    assert "too few patients" in metrics.note["patient", "south"]
    assert "nan" not in ((tmp_path / "out/metrics.csv").read_text() + result.out).lower()
    assert (tmp_path / "out/braf_roc.png").is_file()


def test_no_answer_at_all_is_a_statement(evaluate):
    result = evaluate("slide_id,probability\na1,\n")
    assert result.status == 0 and "no slide got an answer" in result.out


@pytest.mark.parametrize(
    ("rows", "message"),
    [("a1,80", "row 2: the probability"), ("z,0.1", "z not in the manifest"), ("b,0.1\nb,0.2", "row 3: this slide")],
)
def test_unusable_predictions_get_one_line(evaluate, rows, message):
    result = evaluate(f"slide_id,probability\n{rows}\n")
    assert result.status == 2 and message in result.err and result.err.count("\n") == 1


def test_tumornet_s_dice_is_by_area(evaluate, tmp_path):
    write_slide(tmp_path / "s.svs", tissue(400, 100))
    write_qupath(tmp_path / "s.json", feature(rectangle(0, 0, 175, 100)))
    (tmp_path / "s").mkdir()
    tiles = pd.DataFrame({"x": [0, 100, 200, 300], "probability": [0.9, 0.4, 0.35, 0.1]})
    tiles.assign(y=0, width=100, height=100).to_csv(tmp_path / "s/tumornet_tiles.csv")
    result = evaluate(
        "slide_id,model,status,probability,threshold\ns,tumornet,ok,,0.3\n", "slide,annotation\ns.svs,s.json\n"
    )
    assert "2 regions, tumour or other, by patient: AUC" in result.out
    metrics = read_metrics(tmp_path / "out/metrics.csv").set_index("level")
    assert metrics.dice.tolist() == pytest.approx([2 * 1.75 / (3 + 1.75)] * 3)
    assert (metrics.n.tolist(), metrics.auc.tile, metrics.specificity.tile) == ([4, 2, 2], 1, 0.5)


def test_three_classes_of_another_tool_worked_out_by_hand(evaluate, tmp_path):
    header = "slide_id,model,classes,probability,threshold,probability_1,probability_2,probability_3,threshold_1\n"
    rows = ["a,.7,.2,.1", "b,.3,.6,.1", "c,.4,.5,.1", "d,.1,.1,.8"]
    table = "".join(f"{row[0]},Grade,1|2|3,.5,{row[1:]},\n" for row in rows)
    assert evaluate(header + table, "slide,grade\na,1\nb,1\nc,2\nd,3.0\n").status == 0
    metrics = read_metrics(tmp_path / "out/metrics.csv").query("level == 'slide'").set_index("class")
    assert metrics.auc[["1", "2", "3", ""]].tolist() == pytest.approx([3 / 4, 2 / 3, 1, (3 / 4 + 2 / 3 + 1) / 3])
    assert metrics.loc[["1", ""], ["sensitivity", "wrong_calls"]].to_numpy().ravel() == pytest.approx(
        [0.5, 1, 5 / 6, 1]
    )
    assert metrics.accuracy[""] == 0.75
