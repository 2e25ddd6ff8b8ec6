"""How long a server takes to start, with a warm disk and a cold compile cache.

These are round figures. None is measured.
"""

from optiserve.plan.fit import Plan
from optiserve.plan.shape import ModelShape

IMPORT_SECONDS = 20.0
LOAD_GIB_PER_SECOND = 2.0
COMPILE_SECONDS_PER_LAYER = 1.0
CAPTURE_SECONDS_PER_LAYER = 0.4


def loading_seconds(plan: Plan) -> float:
    """Return the time until the weights are loaded, when a launch that cannot fit finds out."""
    return IMPORT_SECONDS + (plan.weights_gib or 0) / LOAD_GIB_PER_SECOND


def startup_seconds(shape: ModelShape, plan: Plan) -> float:
    args = plan.args
    by_layer = args.compiled * COMPILE_SECONDS_PER_LAYER
    by_layer += args.cuda_graphs * CAPTURE_SECONDS_PER_LAYER
    return loading_seconds(plan) + len(shape.layers) / args.pipeline_parallel * by_layer
