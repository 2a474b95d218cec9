"""The manual's examples run as written, but for their time budgets."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

DOCS = Path(__file__).parents[1] / "docs"


def read_code_blocks(page, language):
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL))


@pytest.fixture(autouse=True)
def users_directory(phantoms, tmp_path, monkeypatch):
    directorys = {"low": "noisy", "full": "clean", "images": "noisy", "labels": "masks"}
    for case in range(4):
        copies = {f"{name}/case{case}": source for name, source in directorys.items()}
        copies |= {
            f"cases/{case}/t1": "clean",
            f"cases/{case}/t2": "contrast",
            f"cases/{case}/flair": "noisy",
        }
        for name, source in copies.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(phantoms / source / f"patient{case}.nii.gz", tmp_path / f"{name}.nii.gz")
    shutil.copy(phantoms / "noisy/patient0.nii.gz", tmp_path / "scan.nii.gz")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", ["training.md", "masks.md", "cases.md", "translation.md", "single-scan.md"])
def test_commands(cli, page):
    commands = [
        line
        for line in re.sub(r"--minutes \d+", "--iterations 30", read_code_blocks(page, "sh")).splitlines()
        if line
    ]
    assert commands
    for command in commands:
        status, _, errors = cli(*shlex.split(command)[1:])
        assert status == 0, (command, errors)


def test_python():
    names = {}
    torch.manual_seed(0)
    exec(re.sub(r"minutes=\d+", "iterations=2", read_code_blocks("python.md", "python")), names)
    assert names["image"].shape == (4, 1, 64, 64) and Path("out.nii.gz").exists()
    assert F.mse_loss(names["denoised"], names["clean"]) < F.mse_loss(names["low_dose"], names["clean"]) / 2


def test_links_between_pages_lead_somewhere():
    for page in [DOCS.parent / "README.md", *DOCS.glob("*.md")]:
        for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles], anchor
