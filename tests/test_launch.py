"""Triton's real just-in-time path, up to the launch itself, on a pretended H100. This file is also that process."""

import json
import sys

import pytest


def main():
    import emulator
    import torch
    import triton

    import rnnc
    from rnnc.backends.triton.build import build
    from rnnc.listing import Listing, Setting
    from rnnc.passes.plan import Arithmetic

    def note(kernel, programs, arguments):
        launches.append((kernel.name, kernel.hash, programs, kernel.launch_cooperative_grid or kernel.peers > 1))

    launches, report = [], {}
    emulator.install("cuda:90", note)
    listener = triton.knobs.compilation.listener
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
        triton.knobs.compilation.listener = listener
        report[backend], launches[:] = (list(launches), hits), []
    json.dump(report, sys.stdout)


@pytest.mark.gpu
def test_one_launch_of_one_binary_for_any_length_which_is_the_one_built_ahead():
    from support import run_python

    for launches, built in json.loads(run_python(__file__)).values():
        loops = [launch for launch in launches if launch[0].endswith("ward")]
        assert [name for name, *_ in loops] == ["basic_lstm_forward", "basic_lstm_backward"] * 3
        assert [digest for _, digest, *_ in loops] == built[:2] * 3
        assert all(programs <= 132 and run_at_once for _, _, programs, run_at_once in loops)
        assert {digest for name, digest, *_ in launches if name != "mark_steps"} == {*built}


if __name__ == "__main__":
    main()
