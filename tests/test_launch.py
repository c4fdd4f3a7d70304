"""Triton's real just-in-time path, up to the launch itself, on a pretended H100. This file is also that process."""

import json
import sys
from types import SimpleNamespace

import pytest


def pretend():
    """Compile for real, and note each launch in place of making it."""
    import torch
    import triton
    from triton.backends.compiler import GPUTarget

    from rnnc.backends import select
    from rnnc.backends.triton import run
    from rnnc.passes.plan import TARGETS

    launches = []

    def launcher(source, metadata):
        def launch(programs, *rest):
            tensors = [argument for argument in rest if isinstance(argument, torch.Tensor)]
            launches.append((metadata.name, metadata.hash, programs, metadata.launch_cooperative_grid, len(tensors)))

        return launch

    def properties(device):
        return {"max_shared_mem": TARGETS["cuda:90"].shared_bytes}

    utils = SimpleNamespace(get_device_properties=properties, load_binary=lambda *_: (1, 1, 0, 0, 1024))
    utils.unload_module = lambda module: None
    driver = SimpleNamespace(utils=utils, launcher_cls=launcher, get_current_target=lambda: GPUTarget("cuda", 90, 32))
    driver.get_current_device = driver.get_current_stream = lambda *_: 0
    triton.runtime.driver.set_active(driver)
    run.describe_device = lambda device: TARGETS["cuda:90"]
    select.choose = lambda requested, *_: (requested, "it was asked for")
    return launches


def main():
    import torch
    import triton

    import rnnc
    from rnnc.backends.triton.build import build
    from rnnc.listing import Listing, Setting
    from rnnc.passes.plan import Arithmetic

    launches, report = pretend(), {}
    for backend in ("triton", "gluon"):
        model = rnnc.compile("model M { input 8 bidirectional { basic_lstm(256) } last }", backend=backend).bfloat16()
        for length, state in [(5, None), (16, model.zero_state(16)), (1, None)]:
            x = torch.zeros(16, length, 8, dtype=torch.bfloat16, requires_grad=True)
            model(x, [1] * 16, state)[0].sum().backward()
        listing = Listing(
            model._flow.network,
            Setting(batch=16, arithmetic=Arithmetic("bfloat16"), masked=True, training=True, gluon=backend == "gluon"),
        )
        hits = []
        triton.knobs.compilation.listener = lambda cache_hit, hits=hits, **rest: hits.append(rest["metadata"]["hash"])
        for kernel in listing.kernels().values():
            build(kernel, listing.setting.device)
        triton.knobs.compilation.listener = None
        report[backend], launches[:] = (list(launches), hits), []
    json.dump(report, sys.stdout)


@pytest.mark.gpu
def test_one_cooperative_launch_of_one_binary_for_any_length_which_is_the_one_built_ahead():
    from support import run_python

    for launches, built in json.loads(run_python(__file__)).values():
        assert [name for name, *_ in launches] == ["basic_lstm_forward", "basic_lstm_backward"] * 3
        assert [digest for _, digest, *_ in launches] == built * 3
        assert all(programs <= 132 and is_cooperative for _, _, programs, is_cooperative, _ in launches)


if __name__ == "__main__":
    main()
