"""The pipeline from a checked cell to the programs that a backend runs. Imports no torch."""

from collections.abc import Callable
from dataclasses import dataclass

from rnnc.ir.step import Program, Step
from rnnc.passes.accumulate_totals import accumulate_totals
from rnnc.passes.differentiate import differentiate
from rnnc.passes.fuse_gates import fuse_gates
from rnnc.passes.guard_weights import guard_weights
from rnnc.passes.hoist import hoist
from rnnc.passes.mask_steps import mask_steps
from rnnc.passes.settle_noise import settle_noise
from rnnc.passes.stack_outers import stack_outers

Observer = Callable[[str, Step | Program], None]


@dataclass(frozen=True)
class Variant:
    """What a call asks of a cell. Each variant is compiled separately, so none pays for what it does not use."""

    masked: bool = False
    resets: bool = False
    all_states: bool = False
    noisy: bool = False
    """Whether dropout and zoneout are random, as in training mode."""
    gradients: frozenset[str] | None = None
    """The inputs and weights that need gradients, by key. None if nothing will be differentiated."""
    traced: bool = False
    """Whether PyTorch may differentiate the forward program's own ops."""
    stays: frozenset[str] = frozenset()
    """Ops that the forward loop keeps, though they could leave it."""


def lower(step: Step, variant: Variant, observe: Observer = lambda name, ir: None) -> tuple[Program, Program | None]:
    """The forward program and, if the variant has gradients, the backward one."""
    step = settle_noise(step, variant.noisy)
    step = fuse_gates(step)  # early, so that one product leaves the loop and not one for each gate
    observe("fuse_gates", step)
    guard = variant.traced or variant.gradients is not None
    step = mask_steps(step, variant.masked, variant.resets, variant.all_states, guard)
    step = guard_weights(step) if variant.traced else step
    observe("mask_steps", step)  # before differentiating, which then covers masks and resets
    backward = None
    if variant.gradients is not None:
        step, derivative = differentiate(step, variant.gradients)
        observe("differentiate", derivative)
        derivative = stack_outers(accumulate_totals(derivative))
        backward = hoist(derivative)  # the same pass moves the weight gradients out of this loop
    forward = hoist(step, variant.stays)
    observe("hoist", forward)
    if backward:
        observe("hoist_backward", backward)
    return forward, backward
