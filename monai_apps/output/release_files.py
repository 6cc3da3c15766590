"""Files that no ledger lists: those of release 0.1.0, which kept none, and results that were copied without theirs.

Each is known by what it holds, or by a neighbour that is.
"""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from monai_apps.base.digests import file_digest

HEAD_BYTES = 4096
SHAPES = r"area_um2,compactness,[\w,]+,solidity"
METRICS = r"model,variant,level,split,site(,class)?,n,auc,[\w,]+,missing,note"
TILES = "col,row,x,y,width,height"
# By file name, its first line. A table that a spreadsheet has saved again ends its lines otherwise.
HEADERS = {
    r"predictions\.csv": r"slide_id,patient,model,status,reason,call,probability,tiles,[\w,]+,guarantee,note"
    r"(,caution,mpp,file_mpp,model_version(,classes)?,seen)?(,classes)?(,split)?(,probability_[^\n]*)?",
    r"earlier\.csv": r"slide_id,patient,model,status,reason,call,probability,tiles,[\w,]+,replaced[^\n]*",
    r"patients\.csv": "patient,model,status,reason,call,probability,slides,tumor_mm2,note(,threshold,caution)?"
    "(,probability_[^\n]*)?"
    "|patient,split,probability",
    r"slides\.csv": "slide_id,(status,reason,mpp,tiles,tumor_tiles,reader(,file_mpp,tile_um)?"
    "|model,status,reason,note(,scan)?"
    "|patient,status,reason,tumor_from,tiles,tumor_tiles,nuclei,cells(,otsu_factor)?)",
    r"tiles\.csv": f"{TILES},tumor_fraction,blurred",
    r"overlap_tiles\.csv": f"{TILES},probability,stained_fraction",
    r"(tumornet|bap1|braf)_tiles\.csv": rf"{TILES},probability[\w,]*",
    r"metrics\.csv": f"(member,)?{METRICS}",
    r"site_check\.csv": "model,split,patients,sites,auc,auc_by_chance,p,flagged,note",
    r"paired_scores\.csv": "split,patients,unit,label,probability",
    r"paired_tests\.csv": "split,first,second,patients,left_out,auc_difference,z,p,p_adjusted,note",
    r"ranking\.csv": r"rank,run,val_tile_auc,[\w,]+,test_failed,note",
    r"splits\.csv": "slide_id,patient,split,fold,fitted,left_out",
    r"curves\.csv": "fold,stage,epoch,step,train_loss,val_loss,val_auc,learning_rate",
    r"unmatched\.csv": "kind,name,reason",
    r"(nuclei|cells)\.csv": f"region,col,row,x,y,{SHAPES}",
    r"features\.csv": rf"patient,split,bap1,braf,objects,region,tiles,count,{SHAPES},[\w,]+,pigment_per_tile_um2"
    "(,otsu_factor)?",
    r"(external_)?tests\.csv": r"biomarker,objects,region,feature,[\w,]+,p_adjusted",
    r"nuclear_share\.csv": r"slide_id,model,end,col,row,probability,baseline,[\w,]+,cells_control",
    r"overlap\.csv": r"slide_id,model,status,reason,call,tiles_inside,[\w,]+,alignment,note(,caution)?",
    r"table\.csv": r"member,status(,backbone,pretrained,tile_um,[\w,]+,note)?",
    r"table[3-6]\.csv": r"(member,)?stage,[\w,.-]+,note",
    r"power_law\.csv": r"target_auc,training_slides,basis,[\w,]*note",
    r"failures\.csv": "member,cause",
}
# By file name, how it starts.
STARTS = {pattern: f"({header})\n" for pattern, header in HEADERS.items()} | {
    r"(index|report)\.html": r"<!doctype html>.* · melapath</title>",
    r"\.answers\.json": r'\[(\{"row": |\]$)',
    r"\.[\w.]+\.json": r'\{"inputs": "\w+", "result": ',
    r"status\.json": r'\{\n  "status": "\w+",\n  "exit_status": \w+,\n  "message": ',
    r"annotation\.geojson": r'\{"type": "FeatureCollection", "features": \[\{"type": "Feature", "geometry": ',
    r"transform\.json": r'\{"ihc_to_he": .*"agreement": ',
    r"progress\.json": r'\{"settings_digest": "\w+", "mlflow_run": ',
    r"\.mlflow_run": r"\w+$",
    r"\.fusing": "$",
    r"(tumornet|bap1|braf)\.geojson": r'\{"type":"FeatureCollection"(,"metadata":\{"note": .*?\})?,"features":\[(\]'
    r'|.*"measurements":\{"probability of )',
    r"(tumornet|bap1|braf)_(seg|map|sr)\.dcm": ".{128}DICM.*melapath",
    "Dockerfile": r"ARG BASE\nFROM \$\{BASE\}\nENTRYPOINT [^\n]*entrypoint\.sh\"\]\n$",
}
# By the end of a file's path, the neighbour that was written with it.
WITNESSES = {
    r"overview\.png": "tiles.csv",
    r"tiles/\d+_\d+\.png": "../tiles.csv",
    r"(tumornet|bap1|braf)(_attention)?\.png": r"\1_tiles.csv",
    r"(tumornet|bap1|braf)_(roc|reliability)\.png": "metrics.csv",
    r"(tumornet|bap1|braf)_saliency(_\d+)?\.png": "../nuclear_share.csv",
    r"(bap1|braf)_(nuclei|cells)_boxplots\.png": "tests.csv",
    r"overlays\.png|nuclei\.geojson": "nuclei.csv",
    r"boxplots(_\d+)?\.png": "overlap.csv",
    r"overlap\.png": "overlap_tiles.csv",
    r"checkerboard\.png": "overlap_tiles.csv|transform.json",
    r"learning_curves\.png": "curves.csv|table.csv",
    r"(roc|cohort_size|figures?[\d_]+(with_slides)?)\.png": "table.csv",
}
UNFINISHED_BUNDLE = (
    r"checkpoints/\w+-\w+\.pt|configs/(train\.yaml|inference\.yaml|logging\.conf|metadata\.json)"
    r"|docs/(README\.md|summary\.json)|models/(tumornet/.*|(fold\d+/)?(model|head|familiarity)\.pt)"
)


def written_by_release(path: Path, in_ledger: Callable[[Path], bool] = lambda _: False) -> bool:
    """A neighbour in the same folder that is `in_ledger` is no witness: this file would be there too."""
    path, witnessed = path.absolute(), partial(by_witness, in_ledger=in_ledger)
    # A receipt or a checksum also tells whether the file has been edited since, so these come first.
    judges: tuple[Callable[[Path], bool | None], ...] = (by_receipt, by_checksums, by_start, witnessed, in_training)
    with suppress(OSError):
        return next((verdict for judge in judges if (verdict := judge(path)) is not None), False)
    return False


def by_receipt(path: Path) -> bool | None:
    for receipt in path.parent.glob(".*.json"):
        with suppress(ValueError, KeyError, TypeError):
            return json.loads(receipt.read_bytes())["sizes"][path.name] == path.stat().st_size
    return None


def by_checksums(path: Path) -> bool | None:
    for root in path.parents:
        name, sums = path.relative_to(root).as_posix(), root / "SHA256SUMS"
        if name.partition("/")[0] in ("app", "models", sums.name) and sums.is_file():
            lines = sums.read_text(encoding="utf-8", errors="replace")
            if "  app/melapath.dist-info/METADATA\n" in lines:
                return path == sums or f"{file_digest(path)}  {name}\n" in lines
    return None


def by_start(path: Path) -> bool | None:
    for pattern, start in STARTS.items():
        if re.fullmatch(pattern, path.name) and path.is_file():
            with path.open("rb") as file:
                # TumorNet's tiles come after its outline, which may be long.
                head = file.read(-1 if path.suffix == ".geojson" else HEAD_BYTES)
            return bool(re.match(start.encode(), head, re.DOTALL))
    return None


def by_witness(path: Path, in_ledger: Callable[[Path], bool]) -> bool | None:
    for pattern, witnesses in WITNESSES.items():
        if found := re.search(f"/(?:{pattern})$", path.as_posix()):
            names = [
                name
                for name in found.expand(witnesses).split("|")
                if "/" in name or not in_ledger(path.with_name(name))
            ]
            return any(by_start(path.parent / name) for name in names)
    return None


def in_training(path: Path) -> bool | None:
    """A training or a fusion that was interrupted."""
    for root in path.parents:
        if re.fullmatch(UNFINISHED_BUNDLE, path.relative_to(root).as_posix()) and (
            by_start(root / "checkpoints/progress.json") or by_start(root / ".fusing")
        ):
            return True
    return None
