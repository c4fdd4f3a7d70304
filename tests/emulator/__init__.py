"""A pretended GPU, which runs the PTX that Triton compiles. It says nothing about speed.

Unlike Triton's interpreter it takes Gluon, inline assembly and 16-bit products, runs warps and programs in a random
order, and refuses any access that is misaligned or outside its tensor. Of memory ordering it knows three
things: a ring's wipe lands only at the next fence (in shared memory: barrier), wgmma needs a proxy fence after a store,
and it reads until it is waited for. `RNNC_EMULATE=cuda:90 pytest -m gpu` uses it.
"""

from functools import cache
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget

from emulator.machine import run_grid
from emulator.parse import parse
from rnnc.backends import select
from rnnc.backends.triton import run
from rnnc.passes.plan import TARGETS


def install(target, execute=run_grid):
    """Send Triton's launches on CPU tensors to `execute(kernel, programs, arguments)`."""
    device, compiled = TARGETS[target], {}

    def note(metadata, metadata_group, **rest):
        compiled[metadata["hash"]] = next(path for name, path in metadata_group.items() if name.endswith(".ptx"))

    def launcher(source, metadata):
        @cache
        def code():
            with open(compiled[metadata.hash], encoding="utf-8") as file:
                return parse(file.read())

        kernel, types = SimpleNamespace(code=code, **metadata._asdict()), source.signature.values()

        def launch(clusters, y, z, stream, function, sizes, *rest):
            _, kernel.peers, kernel.shared = sizes
            arguments = zip(rest[-len(types) :], types, strict=True)
            execute(kernel, clusters * kernel.peers, [value for value, type in arguments if type != "constexpr"])

        return launch

    utils = SimpleNamespace(
        get_device_properties=lambda _: {"max_shared_mem": device.shared_bytes},
        load_binary=lambda *_: (1, 1, 0, 0, 1024),
        unload_module=lambda _: None,
    )
    driver = SimpleNamespace(utils=utils, launcher_cls=launcher)
    driver.get_current_target = lambda: GPUTarget("cuda", device.capability, 32)
    driver.get_current_device = driver.get_current_stream = lambda *_: 0
    triton.runtime.driver.set_active(driver)
    triton.knobs.compilation.listener = note
    run.describe_device = lambda _: device
    select._device_obstacle = lambda _: None
