"""The ops that networks and samplers are written over. Only this package knows of kernels and native code."""

from fastdiff.ops.api import (
    Parameterisation,
    add_noise,
    apply_muon_step,
    check_prediction,
    check_usable,
    convolve_pointwise,
    ddim_step,
    group_norm,
    heat,
    heat_pair,
    norm_conv,
    run_chain,
    to_feature,
    to_planes,
)
from fastdiff.ops.autotune.runner import compare_plans
from fastdiff.ops.autotune.spec import NetworkSpec, get_network_spec
from fastdiff.ops.backends.native import gains_by_int16
from fastdiff.ops.devices import describe_machine
from fastdiff.ops.dispatch import disable_fp8, disable_tf32, using
from fastdiff.ops.extension import instruction_set, release_memory
from fastdiff.ops.feature import Feature, Norm, Resample, Shortcut
from fastdiff.ops.graph import GraphCache
from fastdiff.ops.plan import Plan, prepare
from fastdiff.ops.weight_cache import call_at_level, get_cached_embedding

__all__ = [
    "Feature",
    "GraphCache",
    "NetworkSpec",
    "Norm",
    "Parameterisation",
    "Plan",
    "Resample",
    "Shortcut",
    "add_noise",
    "apply_muon_step",
    "call_at_level",
    "check_prediction",
    "check_usable",
    "compare_plans",
    "convolve_pointwise",
    "ddim_step",
    "describe_machine",
    "disable_fp8",
    "disable_tf32",
    "gains_by_int16",
    "get_cached_embedding",
    "get_network_spec",
    "group_norm",
    "heat",
    "heat_pair",
    "instruction_set",
    "norm_conv",
    "prepare",
    "release_memory",
    "run_chain",
    "to_feature",
    "to_planes",
    "using",
]
