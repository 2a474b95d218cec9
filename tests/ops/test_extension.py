import subprocess
import sys

PROGRAM = """
import sys
sys.modules["fastdiff._C"] = None
import fastdiff, numpy, pytest

phantoms, output_directory = sys.argv[1:]
datasets = {"input": f"{phantoms}/noisy", "target": f"{phantoms}/clean"}
model = fastdiff.train("denoise", **datasets, out=output_directory, iterations=2, device="cpu")
assert str(model.plan.choice) == "torch fp32" and not model.spec.calibration.int16
int16_model = fastdiff.Model(model.spec.with_calibration(int16=True), model.net)
assert numpy.isfinite(int16_model.predict(f"{phantoms}/noisy/patient0.nii.gz").data).all()
for options in ({"precision": "int16"}, {"backend": "native"}):
    with pytest.raises(fastdiff.InputError, match="fastdiff._C cannot be imported"):
        fastdiff.load(output_directory, device="cpu", **options).predict(f"{phantoms}/noisy/patient0.nii.gz")
"""


def test_training_and_prediction_use_torch_and_warn_once_without_the_compiled_module(phantoms, tmp_path):
    command = [sys.executable, "-c", PROGRAM, phantoms, tmp_path / "run"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert process.stderr.count("Using torch's ops") == 1
