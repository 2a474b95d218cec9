import os
from contextlib import contextmanager

import pytest

from fastdiff.errors import InputError, raise_all
from fastdiff.scans import find, list_source_files, read
from fastdiff.scans.pairing import pair_cases, split_channels


def pair_paths(specs, stacks=False):
    cases, unpaired = pair_cases(dict(enumerate(specs)), stacks)
    raise_all(unpaired)
    return {name: tuple(sources.values()) for name, sources in cases.items()}


@pytest.fixture
def touch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def create_files(names):
        for name in names.split():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).touch()

    return create_files


@pytest.mark.parametrize(
    ("files", "spec", "names"),
    [
        ("a/x.nii.gz a/Y.NII a/v1.2.npy a/.hidden.nii a/notes.txt a/p.hdr a/p.img", "a", "Y p v1.2 x"),
        ("a/x.nii.gz", "a/x.nii.gz", "x"),
        ("c/p7/p7_t1.nii.gz c/p8/p8_t1.nii.gz c/p8/p8_t2.nii.gz", "c/*/*_t1.nii.gz", "p7 p8"),
        ("c/s1/p7/t1.nii c/s2/p7/t1.nii", "./c/*/*/t1.nii", "s1_p7 s2_p7"),
        ("a/x.nii.gz a/y.nii a/y.json", "a/*", "x y"),
        ("a/x.nii.gz a/y.nii", "a/*.nii*", "x y"),
        ("a/p11.png a/p12.png a/p21.png", "a/p[1]?.png", "11 12"),
        ("a/x_ld.png a/L1/y_ld.png a/L1/y_fd.png", "**/*_ld.png", "a_L1_y a_x"),
        ("a/x.png a/b/y.png", "a/**", "b_y x"),
        ("a[1]/x[2].png", "a[1]", "x[2]"),
        ("a/x...png a/xy.png", "a/x*.png", "scan y"),
    ],
)
def test_case_names(touch, files, spec, names):
    touch(files)
    assert list(find(spec)) == names.split()


@pytest.mark.parametrize(
    ("files", "specs"),
    [
        ("i/a_0000.nii.gz i/b_0000.nii.gz l/a.nii.gz l/b.nii.gz", ["i/*_0000.nii.gz", "l"]),
        ("i/a_0000.nii.gz i/b_0000.nii.gz l/a.nii.gz l/b.nii.gz", ["i", "l"]),
        ("i/a_0000.png i/b_0000.png l/a_0000.png l/b_0000.png", ["i", "l"]),
        ("d/a_ld.png d/a_fd.png d/b_ld.png d/b_fd.png", ["**/*_ld.png", "**/*_fd.png"]),
        ("A/a.npy A/b.npy B/a.npy B/b.npy", ["A/", "B/"]),
        ("i/a.jpg i/b.jpg l/a.png l/b.png", ["i", "l"]),
    ],
)
def test_usual_layouts_pair(touch, files, specs):
    touch(files)
    assert [[path.name[0] for path in paths] for paths in pair_paths(specs).values()] == [
        ["a", "a"],
        ["b", "b"],
    ]


def test_collections_pair_by_name_and_every_unpaired_case_is_listed(touch):
    touch("x/a.png x/b.png y/b.png y/c.png")
    with pytest.raises(InputError, match=r"(?s)2 problems.*'a' has no match in y.*'c' has no match in x"):
        pair_paths(["x", "y"])
    assert list(pair_cases({"a": "x", "b": "y"})[0]) == ["b"]
    assert list(pair_paths(["x/a.png", "y/c.png"])) == ["a"]


def test_nnunet_channels_are_inputs_and_numbered_slices_are_not(touch):
    touch("i/a_0000.nii i/a_0001.nii i/b_0000.nii i/b_0001.nii l/a.nii l/b.nii")
    for inputs in (split_channels(["i"], target="l"), split_channels(["i"], count=2)):
        assert [path.name for path in pair_paths([*inputs, "l"])["b"]] == [
            "b_0000.nii",
            "b_0001.nii",
            "b.nii",
        ]
    assert split_channels(["i"], target="i") == split_channels(["i"], count=1) == ["i"]
    touch("i/c_0000.nii l/c.nii")
    with pytest.raises(InputError, match="'c' has no match"):
        pair_paths([*split_channels(["i"], target="l"), "l"])


def test_errors(touch):
    touch("twice/a.png twice/a.nii deep/case/t1.nii")
    for spec, cause in {
        "twice": "named 'a'",
        "deep": "quoted glob",
        "no*": "found none",
        "no": "no such",
    }.items():
        with pytest.raises(InputError, match=cause):
            find(spec)


def test_directories_of_numbered_images(touch):
    touch("d/7/T2-7_1.png d/7/T2-7_2.png d/8/T2-8_1.png d/8/T2-8_2.png")
    assert list(find("d", stacks=True)) == list(find("d/*", stacks=True)) == ["7", "8"]
    assert list(pair_paths(["d/7"], stacks=True)) == ["7"]
    assert list(find("d/7")) == ["T2-7_1", "T2-7_2"]


def test_dicom_directories(make_series, stored, tmp_path):
    directories = {"a": make_series(stored, "all/a"), "b_study_2": make_series(stored, "all/b/study/2")}
    assert find(tmp_path / "all") == directories
    assert find(tmp_path / "all/*") == {"a": directories["a"]}
    for name in ("x.dcm", "y.dcm"):
        singles = make_series(stored[:1], "singles", [name])
    (singles / "broken.dcm").write_text("reported when it is read")
    assert list(find(singles)) == ["broken", "x", "y"]


def test_a_broken_link_is_never_skipped(touch, tmp_path):
    touch("a/x.nii c/p1/t1.nii c/p2/t2.nii s/1.png s/2.png")
    for link in ("a/y.nii", "c/p2/t1.nii", "s/3.png"):
        (tmp_path / link).symlink_to("gone")
    assert list(find("a")) == list(find("a/*.nii")) == ["x", "y"]
    assert list(find("c/*/t1.nii")) == ["p1", "p2"]
    with pytest.raises(InputError, match=r"y\.nii: is a broken link to gone"):
        read(find("a")["y"])
    assert len(list_source_files("s")) == 3
    (tmp_path / "c/p3").symlink_to("unmounted")
    for spec in ("c", "c/*", "c/*/t1.nii", "c/**/t1.nii", "c/p3"):
        with pytest.raises(InputError, match="p3: is a broken link to unmounted"):
            find(spec)


@pytest.fixture
def ordinary_user(tmp_path):
    """Permissions do not hold for root."""

    @contextmanager
    def drop_privileges():
        user = os.geteuid()
        tmp_path.chmod(0o755)
        os.seteuid(user or 65534)
        try:
            yield
        finally:
            os.seteuid(user)

    return drop_privileges


@pytest.mark.parametrize(
    ("closed", "mode", "specs"),
    [
        ("c/p2", 0, ["c", "c/*", "c/*/t1.nii", "c/*/*.nii", "c/**/t1.nii", "c/**"]),
        ("c/p2", 0o444, ["c", "c/*/t1.nii", "c/*/*.nii"]),
        ("c/p2", 0o111, ["c", "c/*/*.nii", "c/**/*.nii"]),
        ("c/p2/IM0001", 0, ["c/p2", "c/*/*"]),
    ],
)
def test_what_may_not_be_opened_is_reported(touch, tmp_path, ordinary_user, closed, mode, specs):
    touch("c/p1/t1.nii c/p2/t1.nii c/p2/IM0001")
    (tmp_path / closed).chmod(mode)
    for spec in specs:
        with pytest.raises(InputError, match=f"{closed}.*Permission denied"), ordinary_user():
            find(spec)
    (tmp_path / closed).chmod(0o755)
