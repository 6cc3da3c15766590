import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
import pytest

from builders import glass, write_slide
from monai_apps.deploy.package import image_commands
from monai_apps.deploy.staging import stage

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the Deploy SDK is for Linux")
CHECKOUT = Path(__file__).parents[2]
NOBODY = 54321  # It has no account.


@pytest.fixture(scope="module")
def package(tumornet, braf, bap1):
    """Outside pytest's own folder, which only its owner may enter."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        stage([tumornet, braf, bap1], Path(folder))
        yield Path(folder)


def test_a_package_is_pinned_summed_and_names_no_patient(package, cohort):
    assert all(re.fullmatch(r"[\w-]+==[\w.]+", line) for line in (package / "app/requirements.txt").read_text().split())
    subprocess.run(["sha256sum", "--check", "--quiet", "SHA256SUMS"], cwd=package, check=True)
    texts = [file for file in (package / "models").rglob("*") if file.is_file() and file.suffix != ".pt"]
    private = re.compile(rf"\bP0[0-2]\d\b|synthetic-0[0-2]\d|{re.escape(str(cohort.parents[1]))}")
    assert len(texts) > 10
    assert [file for file in texts if private.search(file.read_text())] == []


def test_without_docker_it_says_what_remains(melapath, braf, untaught, tmp_path, monkeypatch):
    monkeypatch.setattr("monai_apps.deploy.package.has_docker_engine", lambda: False)
    result = melapath("package", "--model", braf, "--out", tmp_path)
    assert (result.status, "monai-deploy package" in result.err) == (0, True)
    assert "holds no TumorNet" in melapath("package", "--model", untaught, "--out", tmp_path).err
    assert (tmp_path / "models/braf/models/model.pt").is_file()


def test_the_real_packager_accepts_it(package, tmp_path, monkeypatch):
    from holoscan_cli.__main__ import main
    from holoscan_cli.packager.container_builder import BuilderBase
    from holoscan_cli.packager.parameters import PlatformBuildResults

    tags = []

    def keep_context(builder, dockerfile, platform):
        shutil.copytree(Path(dockerfile).parent, tmp_path / "context", ignore=shutil.ignore_patterns("*.pt"))
        tags.append(platform.tag)
        result = PlatformBuildResults(platform)
        result.succeeded = True
        return result

    first, second = image_commands(package, "registry.example:5000/pathology/melapath:1.0")
    monkeypatch.setattr("requests.get", None)
    monkeypatch.setattr(BuilderBase, "_build_internal", keep_context)
    monkeypatch.setattr("logging.config.dictConfig", lambda _: None)
    monkeypatch.setattr(sys, "argv", [*first, "--build-cache", str(tmp_path)])
    main()
    context = tmp_path / "context"
    app, pkg = (json.loads((context / f"map/{name}.json").read_text()) for name in ("app", "pkg"))
    assert json.loads(app["command"]) == ["python3", "/opt/holoscan/app"]
    assert pkg["models"] == {name: f"/opt/holoscan/models/{name}" for name in ("bap1", "braf", "tumornet")}
    assert pkg["resources"]["gpu"] == 1
    assert all(
        line in (context / "Dockerfile").read_text()
        for line in ("COPY ./app /opt/holoscan/app", "monai-deploy-app-sdk==4.0.0")
    )
    assert (context / "pip/requirements.txt").read_text().split() == (
        package / "app/requirements.txt"
    ).read_text().split()
    assert (context / "app/entrypoint.sh").is_file()
    assert f"BASE={tags[0]}" in second


def test_damaged_weights_reach_whoever_runs_the_container(package, case, tmp_path):
    models = shutil.copytree(package / "models/tumornet", tmp_path / "models/tumornet")
    (models / "models/model.pt").write_bytes(b"damaged")
    paths = {"INPUT": case.slide, "OUTPUT": tmp_path / "out", "MODEL": models.parent}
    environment = os.environ | {f"HOLOSCAN_{name}_PATH": str(path) for name, path in paths.items()}
    assert subprocess.run(["sh", package / "app/entrypoint.sh"], env=environment, check=False).returncode == 2
    status = json.loads((tmp_path / "out/status.json").read_text())
    assert status["status"] == "failed"
    assert "tumornet/models/model.pt: missing or damaged" in status["message"]


def test_the_app_runs_alone_offline_and_equals_predict(melapath, package, skin, tumornet, braf, bap1, tmp_path):
    uv, python = shutil.which("uv", path=f"{CHECKOUT / '.tools/bin'}:{os.environ['PATH']}"), Path("/usr/bin/python3")
    if (
        not uv
        or not python.exists()
        or os.geteuid()
        or subprocess.run(["unshare", "-nm", "true"], check=False).returncode
    ):
        pytest.skip("this takes uv, the system's Python, and root, to make namespaces and become another user")
    subprocess.run([uv, "venv", "-q", "--no-project", "--python", python, package / "env"], check=True, cwd=package)
    install = [uv, "pip", "install", "-q", "--no-deps", "--python", package / "env", "-r", "app/requirements.txt"]
    subprocess.run(install, check=True, cwd=package)
    # Holoscan finishes its own install at Python's first start, which must be by the environment's owner.
    subprocess.run([package / "env/bin/python", "-c", "pass"], check=True)
    slides, out = package / "in", package / "out"
    for folder in (slides, out):
        folder.mkdir()
        os.chown(folder, NOBODY, NOBODY)
    shutil.copy(skin, slides / "good.svs")
    write_slide(slides / "blank.svs", glass(600, 600))
    (slides / "corrupt.svs").write_bytes(skin.read_bytes()[:5000])
    hide = "".join(f"mount -t tmpfs none {shlex.quote(str(folder))} && " for folder in (CHECKOUT, braf.parent))
    run = f"setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups sh app/entrypoint.sh -i in -o out -m models"
    environment = {"PATH": f"{package}/env/bin:/usr/bin:/bin", "HOME": "/", "OMP_NUM_THREADS": "1"}
    assert (
        subprocess.run(["unshare", "-nm", "sh", "-c", hide + run], cwd=package, env=environment, check=False).returncode
        == 1
    )

    status, rows = json.loads((out / "status.json").read_text()), pd.read_csv(out / "predictions.csv")
    assert (status["status"], {failure["slide_id"] for failure in status["failures"]}) == ("failed", {"corrupt"})
    assert rows.status[rows.model == "tumornet"].tolist() == ["no_call", "failed", "ok"]
    melapath("predict", slides, "--model", tumornet, "--model", bap1, "--model", braf, "--out", tmp_path)
    for model in ("tumornet", "bap1", "braf"):
        ours, theirs = (pd.read_csv(folder / f"good/{model}_tiles.csv") for folder in (out, tmp_path))
        assert len(ours) > 10
        pd.testing.assert_frame_equal(ours, theirs, atol=1e-4)
    app_files, command_files = (
        {file.relative_to(folder) for file in folder.rglob("[!.]*") if ".records" not in file.parts}
        for folder in (out, tmp_path)
    )
    assert app_files == command_files | {Path("status.json")}
