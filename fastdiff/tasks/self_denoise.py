"""Denoising without a target, from simulated noise like the scan's own."""

from fastdiff.config.layout import SliceContext
from fastdiff.config.methods import SingleCallConfig
from fastdiff.config.tasks import ImageConfig
from fastdiff.tasks.definition import Task, TaskDefinition
from fastdiff.tasks.parts.self_denoising.examples import RecorruptionExamples, RecorruptionValidator
from fastdiff.tasks.parts.self_denoising.loading import SIGMA, NoiseMeasuringLoader, SelfDenoiseOptions
from fastdiff.tasks.parts.self_denoising.reconstructor import SelfDenoisingReconstructor
from fastdiff.tasks.recipe import MUON, create_single_scan_recipe


def build_task(config: ImageConfig, options: SelfDenoiseOptions) -> Task:
    examples = RecorruptionExamples(config)
    return Task(examples, RecorruptionValidator(examples), SelfDenoisingReconstructor(config, options))


def create_loader(options: SelfDenoiseOptions) -> NoiseMeasuringLoader:
    return NoiseMeasuringLoader(has_common_units=True, auxiliary_roles=(SIGMA,), options=options)


_FAST = create_single_scan_recipe(
    SingleCallConfig(name="recorrupted"),
    width=16,  # its targets are noisy, so more iterations beat more weights
    context=SliceContext(neighbour_distances=(1,), noise_level=True),
    hyperparameters=MUON.replace(batch_size=5, crop=32, adam_rate=8e-3, muon_rate=0.05),
)

SELF_DENOISE = TaskDefinition(
    name="self-denoise",
    command="denoise",
    input_counts=range(1, 2),
    has_target=False,
    config_type=ImageConfig,
    options_type=SelfDenoiseOptions,
    recipes={"fast": _FAST},
    create_loader=create_loader,
    build=build_task,
)
