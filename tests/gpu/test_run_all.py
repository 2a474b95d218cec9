from tests.gpu.run_all import run_stages


def test_a_stage_that_fails_or_hangs_does_not_stop_the_next(tmp_path):
    stages = [
        ("hangs", 0.001, ("-c", "import time; time.sleep(999)")),
        ("fails", 1, ("-c", "1 / 0")),
        ("works", 1, ("-c", "print(7)")),
    ]
    assert run_stages(stages, 200, tmp_path) == {"hangs": "STOPPED", "fails": "FAILED", "works": "passed"}
    assert (tmp_path / "works.log").read_text() == "7\n"
