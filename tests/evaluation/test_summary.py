"""Labels, groups, the change from the baseline, and the arguments that choose them."""

import json

import numpy as np
import pytest
from scipy import stats
from typer.testing import CliRunner

from fastdiff import InputError, Scan, evaluate
from fastdiff.cli.commands import app


def make_stripes(*labels):
    return Scan(np.tile(labels, (4, 1)), is_mask=True)


def test_the_change_has_the_interval_of_a_paired_t_test(ct):
    new, old = [10, 14, 9, 30], [20, 15, 19, 45]
    results, baselines = ([Scan(ct + error) for error in errors] for errors in (new, old))
    change = evaluate(results, [Scan(ct)] * 4, baseline=baselines)["change"]["mae"]
    low, high = stats.ttest_rel(new, old).confidence_interval()
    assert change == pytest.approx({"mean": -9, "low": low, "high": high, "cases": 4})
    alone = evaluate(results[0], Scan(ct), baseline=baselines[0])["change"]["mae"]
    assert alone == {"mean": -10, "low": None, "high": None, "cases": 1}


@pytest.mark.parametrize(
    "label", ["core=1,4", [" core = 4, 1"], {"core": (1, 4)}, {"core": np.array([1, 4])}]
)
def test_a_group_is_one_structure_and_changes_no_other_score(label):
    collections, options = (
        (make_stripes(0, 4, 1, 2, 2), make_stripes(0, 1, 4, 4, 2)),
        {"baseline": make_stripes(0, 1, 2, 2, 2)},
    )
    scores, plain = (evaluate(*collections, masks=True, label=x, **options) for x in (label, None))
    mean, change = scores["mean"], scores["change"]["labels"]["core"]["dice"]["mean"]
    core = [side["labels"].pop("core")["dice"] for side in (mean, mean["baseline"])]
    assert (*core, change) == pytest.approx((0.8, 0.5, 0.3))
    assert (mean, scores["settings"]["groups"]) == (plain["mean"], {"core": [1, 4]})


def test_a_group_can_join_a_binary_result_to_a_truth_of_several_labels():
    scores = evaluate(make_stripes(0, 255, 255), make_stripes(0, 1, 4), masks=True, label="whole=1,4,255")
    assert scores["mean"]["labels"]["whole"]["dice"] == 1


def test_labels_that_only_one_dataset_has_are_named():
    scores = evaluate(make_stripes(0, 1, 2, 3), make_stripes(0, 1, 2, 4), masks=True, label={"odd": 9})
    assert (scores["mean"]["dice"], list(scores["mean"]["labels"])) == (0.5, ["1", "2", "3", "4"])
    starts = [
        "Labels [3] occur only in the result",
        "Labels [4] occur only in the truth",
        "Labels [9] of the",
    ]
    assert all(note.startswith(start) for note, start in zip(scores["notes"], starts, strict=True))


def test_the_command_prints_each_labels_baseline_and_change(save, tmp_path):
    for directory, labels in {"out": (1, 1, 4, 0), "truth": (1, 1, 4, 4), "tool": (1, 2, 4, 4)}.items():
        for name in "ab":
            save(f"{directory}/{name}.nii", make_stripes(*labels).data[..., None])
    command = ["evaluate", f"{tmp_path}/out", f"{tmp_path}/truth", "--masks", f"--baseline={tmp_path}/tool"]
    command += ["--label", "[bold]all=1,2,4", "--label", "one=1", f"--image={tmp_path}/tool"]
    lines = [" ".join(line.split()) for line in CliRunner().invoke(app, command).output.splitlines()]
    assert "label 1 1.0000 1.0000 0.00 0.6667 0.5000 1.00" in lines
    assert "label 2 0.0000 0.0000 5.66" in lines  # only the baseline has it
    assert any(line.startswith("[bold]all -0.1429 (-0.1429 to -0.1429)") for line in lines)
    change = json.loads(CliRunner().invoke(app, [*command, "--json"]).output)["change"]
    assert list(change["labels"]) == ["1", "4", "[bold]all", "one"]


def test_a_collection_is_a_path_a_scan_or_a_list_of_either(save, ct):
    result, truth = save("out/a.nii", ct + 10), save("truth/a.nii", ct)
    scan = Scan(ct + 10, np.eye(4))
    for predicted in (result, str(result), result.parent, [result], (scan,), scan):
        assert evaluate(predicted, truth)["mean"]["mae"] == 10


def test_unpaired_cases_are_rejected_or_skipped_and_listed(save, ct):
    save("truth/extra.nii", ct)
    collections = save("out/a.nii", ct).parent, save("truth/a.nii", ct).parent
    with pytest.raises(InputError, match=r"extra.*--skip-unpaired"):
        evaluate(*collections)
    scores = evaluate(*collections, skip_unpaired=True)
    assert (list(scores["cases"]), "extra" in scores["notes"][0]) == (["a"], True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"predicted": np.zeros((4, 2))}, "wrap an array"),
        ({"predicted": None}, "expected a path or a Scan"),
        ({"truth": []}, "empty list"),
        ({"baseline": 3}, "baseline: expected a path"),
        ({"region": True}, "region: expected a path"),
        ({"image": np.zeros((4, 2))}, "image: expected a path"),
        ({"masks": "labels/"}, "masks: expected True or False"),
        ({"report": True}, "report: expected"),
        ({"axis": 2}, "axis: expected"),
        ({"align": "nearest"}, "align: expected"),
        ({"align": "rigid"}, "masks cannot be registered"),
        ({"masks": False, "intensity": (0, 1)}, "expected an intensity"),
        ({"masks": False, "align": "deformable"}, "deformable needs --image"),
        ({"masks": False, "label": "a=1"}, "add --masks"),
        *(
            ({"label": x}, "label: ")
            for x in ["1,4", "a=", "a=1.5", "2=1,4", "a=0,1", ["a=1", "a=2"], 4, {"a": []}]
        ),
    ],
)
def test_an_invalid_argument_is_an_input_error(arguments, message):
    with pytest.raises(InputError, match=message):
        evaluate(**{"predicted": make_stripes(0, 1), "truth": make_stripes(0, 1), "masks": True} | arguments)
