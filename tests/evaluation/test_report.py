import base64
import io
import os
import re
import shutil
import subprocess

import nibabel
import numpy as np
import pytest
import SimpleITK
from PIL import Image

from fastdiff import Scan
from fastdiff.errors import InputError
from fastdiff.evaluation import evaluate, report, save_comparison
from fastdiff.evaluation.drawing import ERROR_COLOURS, assign_label_colours, make_error_panel
from fastdiff.evaluation.windows import (
    BONE,
    BRAIN,
    LUNG,
    SOFT_TISSUE,
    Window,
    choose_ct_windows,
    compute_percentile_window,
)


def extract_previews(page):
    matches = re.findall(r'<img alt="(\w+)" src="data:image/png;base64,([^"]+)"', page)
    return [(title, np.array(Image.open(io.BytesIO(base64.b64decode(data))))) for title, data in matches]


def count_pixels(preview, colour):
    return np.count_nonzero((preview == colour).all(-1))


def make_square(shift=0):
    mask = np.zeros((32, 32))
    mask[8:24, 8 + shift : 24 + shift] = 255
    return mask


@pytest.fixture
def render_report(tmp_path):
    def render_page(*sets, **options):
        evaluate(*sets, report=tmp_path / "report.html", **options)
        return (tmp_path / "report.html").read_text(encoding="utf-8")

    return render_page


def test_three_planes_keep_their_true_aspect_and_pass_through_the_error(save, render_report, ct):
    result = ct.copy()
    result[6, 15, 4] += 500
    paths = [save(f"{n}.nii", data, (1, 2, 4)) for n, data in enumerate([result, ct, ct + 9])]
    page = render_report(*paths[:2], baseline=paths[2])
    shown = extract_previews(page)
    assert [title for title, _ in shown] == ["input", "result", "truth", "error"] * 3
    # 24 mm from right to left, 40 from front to back, 24 from head to foot.
    assert [preview.shape[:2] for _, preview in shown[::4]] == [(512, 307), (512, 512), (307, 512)]
    assert re.findall(r"\w+ slice \d+", page) == ["Axial slice 5", "Coronal slice 5", "Sagittal slice 18"]
    rows, columns = np.nonzero(shown[3][1][..., 2] < 100)
    assert (rows.mean() / 512, columns.mean() / 307) == pytest.approx((4.5 / 20, 17.5 / 24), abs=0.01)


def test_a_series_shows_its_worst_volume(save, render_report, ct):
    series = np.stack([ct] * 3, -1)
    assert "Volume 2 " in render_report(save("a.nii", np.add(series, [1, 9, 3])), save("b.nii", series))


@pytest.mark.parametrize("shape", [(8, 8), (8, 8, 3)])
def test_a_blank_image_has_one_plane(save, render_report, shape):
    assert (
        len(extract_previews(render_report(save("a.png", np.zeros(shape)), save("b.png", np.zeros(shape)))))
        == 3
    )


def test_masks_show_the_true_contour_and_each_error(save, render_report):
    shown = dict(
        extract_previews(
            render_report(save("a.png", make_square(2)), save("b.png", make_square()), masks=True)
        )
    )
    assert count_pixels(shown["result"], 255) == 256**2 - 254**2
    assert count_pixels(shown["error"][:, :256], ERROR_COLOURS["missed"]) == 32 * 256
    assert count_pixels(shown["error"][:, 256:], ERROR_COLOURS["extra"]) == 32 * 256


@pytest.mark.parametrize(
    ("limit", "value", "preview_count"), [("PREVIEW_CASES", 2, 2), ("PREVIEW_BYTES", 10, 1)]
)
def test_every_case_is_listed_worst_first_but_few_have_previews(
    save, render_report, monkeypatch, limit, value, preview_count
):
    monkeypatch.setattr(report, f"MAX_{limit}", value)
    for name, error in [("p0", 5), ("p1", 50), ("p2", 1), ("p3", 20)]:
        paths = save(f"out/{name}.png", np.full((8, 8), error)), save(f"truth/{name}.png", np.zeros((8, 8)))
    page = render_report(paths[0].parent, paths[1].parent)
    assert re.findall(r">(p\d)<", page) == ["p1", "p3", "p0", "p2", *["p1", "p3"][:preview_count]]
    assert str(paths[0].parent) not in page


def test_an_existing_report_is_rejected_before_any_scan_is_read(save, render_report, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(InputError, match=r"report\.html: already exists"):
        render_report("absent", "absent")
    assert (tmp_path / "report.html").read_text() == "mine"
    scan = save("a.png", make_square())
    assert "100.00" in render_report(scan, scan, overwrite=True)
    with pytest.raises(InputError, match=r"ends in \.html"):
        evaluate(scan, scan, report=scan, overwrite=True)


def test_a_browser_draws_the_previews_and_keeps_names_as_text(save, render_report, tmp_path):
    browser = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if browser is None:
        pytest.skip("needs Chromium")
    options = {
        "label": "<b>all=255",
        "baseline": save("b.png", make_square(1)),
        "image": save("i.png", make_square()),
    }
    page = render_report(
        save("<b>é&amp;.png", make_square(4)), save("truth.png", make_square()), masks=True, **options
    )
    assert set(re.findall(r'(?:src|href)="(data:|#|[^"]*)', page)) == {"data:", "#"}

    flags = ["--headless", "--no-first-run", f"--user-data-dir={tmp_path / 'profile'}"]
    flags += [f"--disable-{x}" for x in ["gpu", "quic", "background-networking", "component-update", "sync"]]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")
    flags += ["--window-size=1000,1400", f"--screenshot={tmp_path / 'shot.png'}", "--dump-dom"]
    command = [browser, *flags, (tmp_path / "report.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True).stdout
    assert dom.count(">&lt;b&gt;é&amp;amp;<") == 2
    assert dom.count(">&lt;b&gt;all<") == 3
    assert "<b>" not in dom
    shot = np.array(Image.open(tmp_path / "shot.png").convert("RGB"))
    assert count_pixels(shot, ERROR_COLOURS["missed"]) > 3000


def test_the_error_is_red_above_the_truth_and_blue_below():
    truth = np.full((2, 2), 100, np.uint8)
    result = np.array([[110, 90], [100, 100]], np.uint8)
    panel = make_error_panel(result, truth, Window(0, 500))
    assert (panel.error_limit, panel.pixels[0, 0].argmax(), panel.pixels[0, -1].argmax()) == (10, 0, 2)


@pytest.mark.parametrize("shape", [(12, 16), (3, 12, 16)])
def test_a_comparison_replaces_the_last_one(tmp_path, shape):
    path = tmp_path / "sample.png"
    path.write_text("old")
    save_comparison(path, np.full((12, 16), 1), np.full(shape, 2), np.full(shape, 3), (0, 5), r"$\odd$")
    preview = np.array(Image.open(path).convert("RGB"))
    assert all(count_pixels(preview, grey) > 50_000 for grey in (51, 102, 153))
    assert list(tmp_path.iterdir()) == [path]


def extract_side_labels(page):
    """Of the first preview in each row."""
    rows = [re.findall(r'class="side">(\w)', row)[:2] for row in page.split("<h3>")[1:]]
    return ["".join(row) for row in rows]


@pytest.mark.parametrize("step", [1, -1])
def test_the_patients_right_is_marked_and_on_the_left_in_any_storage_order(save, render_report, step):
    truth = np.zeros((20, 20, 5))
    truth[15:18, 8:12, 1:4] = 1  # RAS+, so on the right
    path = save("a.nii", truth[::step], (step, 1, 1))
    page = render_report(path, path, masks=True)
    assert extract_side_labels(page) == ["RL", "RL", "AP"]
    assert np.nonzero(extract_previews(page)[1][1].any(2))[1].max() < 256


@pytest.mark.parametrize("source_type", ["png", "npy", "array", "a.nii", "a.hdr", "a.mha"])
def test_no_side_is_marked_where_none_is_known(save, render_report, tmp_path, ct, source_type):
    np.save(tmp_path / "a.npy", ct)
    nibabel.save(nibabel.Nifti1Image(ct, None), tmp_path / "a.nii")
    nibabel.save(nibabel.AnalyzeImage(ct, None), tmp_path / "a.hdr")
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(ct), tmp_path / "a.mha")
    scans = {"png": save("a.png", make_square()), "npy": tmp_path / "a.npy", "array": Scan(ct)}
    scan = scans.get(source_type, tmp_path / source_type)
    assert set(extract_side_labels(render_report(scan, scan))) == {""}


def test_contours_lie_on_the_scan_cropped_to_them_with_a_key(save, render_report):
    truth, scan = np.zeros((2, 256, 256))
    truth[30:46, 200:216], scan[30:46, 200:216] = 7, 100
    mask = save("a.png", truth)
    page = render_report(mask, mask, masks=True, image=save("scan.png", scan))
    shown, colour = dict(extract_previews(page))["truth"], assign_label_colours([7])[7]
    assert count_pixels(shown, colour) == 128**2 - 124**2  # 16 of the 64 pixels shown
    assert (shown[256, 256].tolist(), shown[0, 0].tolist()) == ([204] * 3, [0] * 3)
    assert f'rgb{colour}"></i>label 7<' in page


def test_images_change_no_score_whatever_their_grid_or_number(save, tmp_path):
    rng = np.random.default_rng(0)
    for name in "ab":
        for source_type in ("out", "truth"):
            save(f"{source_type}/{name}.nii", rng.random((12, 12, 6)) > 0.5)
    for name in "az":
        save(f"scans/{name}.nii", rng.random((4, 4, 3, 2)) * [[[[0], [1], [1]]]], (2, 2, 1))
    sets, page = (tmp_path / "out", tmp_path / "truth"), tmp_path / "report.html"
    options = {"masks": True, "image": tmp_path / "scans", "report": page}
    with pytest.raises(InputError, match="case 'b' has no scan"):
        evaluate(*sets, **options)
    assert evaluate(*sets, **options, skip_unpaired=True) | {"notes": []} == evaluate(*sets, masks=True)
    assert page.read_text(encoding="utf-8").count("<small>window") == 6


def test_what_a_scan_lacks_is_drawn_black(save, render_report, ct):
    shown = dict(
        extract_previews(render_report(save("a.nii", ct[:10]), save("b.nii", ct), region="overlap"))[:3]
    )
    assert shown["result"][:, :290].max() == 0 < shown["truth"][:, :290].max()


def test_an_end_slice_is_shown_only_if_it_has_all_the_error(save, render_report, ct):
    truth = save("truth.nii", ct)
    assert "Axial slice 3 " in render_report(save("a.nii", np.add(ct, [90, 1, 2, 1, 1, 80])), truth)
    assert "Axial slice 1 " in render_report(
        save("a.nii", np.add(ct, [90, 0, 0, 0, 0, 0])), truth, overwrite=True
    )


@pytest.mark.parametrize(
    ("wall", "inside", "expected"),
    [
        (-90, 50, [SOFT_TISSUE]),
        (900, 30, [BRAIN]),
        (30, -850, [LUNG, SOFT_TISSUE]),
        (40, 700, [BONE, SOFT_TISSUE]),
    ],
)
def test_a_ct_gets_the_windows_of_its_anatomy(wall, inside, expected):
    plane = np.pad(np.pad(np.full((40, 40), inside), 2, constant_values=wall), 9, constant_values=-1000)
    assert choose_ct_windows(plane) == expected


@pytest.mark.parametrize("value", [-3.0, 0.0, 1e-9, 7.0])
def test_a_blank_slice_has_a_window(value):
    window = compute_percentile_window(np.full((4, 4), value))
    assert window.low < window.high


def test_an_mr_beside_a_ct_has_its_own_window(save, render_report, ct):
    mr = np.where(ct > -1000, 900, 30)
    page = render_report(save("a.nii", ct + 5), save("ct.nii", ct), baseline=save("mr.nii", mr))
    scales = re.findall(r"<figcaption>\w+<small>([^<]*)", page)[:4]
    assert scales == ["window 30 to 900", *["soft tissue window -160 to 240 HU"] * 2, "±5 HU"]
