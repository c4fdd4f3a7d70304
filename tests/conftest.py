import os
import sys
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import rnnc
from rnnc.backends.cpu import run as native
from rnnc.cli import main
from rnnc.runtime.recurrence import compiled

sys.path.insert(0, str(Path(__file__).parent))
from spec_files import SpecFile
from support import is_interpreted

HAS_GPU = torch.cuda.is_available()
if target := os.environ.get("RNNC_EMULATE"):
    import emulator

    emulator.install(target)
elif not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
    if find_spec("triton"):
        import quick_interpreter

        quick_interpreter.install()
torch.set_num_threads(1)  # the tests run in parallel processes


def pytest_collect_file(parent, file_path):
    return (
        SpecFile.from_parent(parent, path=file_path)
        if file_path.suffix == ".rnn" and "specs" in file_path.parts[-3:]
        else None
    )


def pytest_itemcollected(item):
    if "triton_backend" in getattr(item, "fixturenames", ()):
        item.add_marker("gpu")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and find_spec("triton") is None:
        pytest.skip("Triton is not installed")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@dataclass
class Backend:
    name: str
    device: str

    def compile(self, spec, **options):
        """A spec, or just a model's body, with exact products so that one tolerance suits every backend."""
        spec = spec if "model " in spec else f"model Test {{ {spec} }}"
        return rnnc.compile(spec, backend=self.name, precision="ieee", **options).to(self.device)

    def needs(self, dtype):
        if self.name == "cpu" and dtype is not torch.float32:
            pytest.skip("the native CPU backend is for float32")
        return dtype

    def randn(self, *shape, **keywords):
        return torch.randn(*shape, device=self.device, **keywords)


TRITON = Backend("triton", "cuda" if HAS_GPU else "cpu")


@pytest.fixture(
    params=[Backend("torch", "cpu"), Backend("cpu", "cpu"), pytest.param(TRITON, marks=pytest.mark.gpu)],
    ids=lambda b: b.name,
)
def backend(request):
    """Each backend in turn. Triton's kernels run on the GPU if there is one, and else in the interpreter."""
    return request.param


@pytest.fixture
def triton_backend():
    return TRITON


@pytest.fixture
def tight_device(monkeypatch):
    """Plan for a smaller GPU, so that small cells get the plans of large ones: exchanges, streaming and many tiles."""

    def shrink(shared_bytes, processors=4):
        if shared_bytes and find_spec("triton"):
            from rnnc.backends.triton import run

            real = run.describe_device(torch.device(TRITON.device, 0))
            small = replace(real, shared_bytes=shared_bytes, processors=processors)
            monkeypatch.setattr(run, "describe_device", lambda device: small)

    compiled.cache_clear()
    yield shrink
    compiled.cache_clear()


@pytest.fixture
def no_bundles(monkeypatch):
    """Even short calls leave all the work around the loop to PyTorch."""
    monkeypatch.setattr("rnnc.backends.triton.run.bundled", lambda *_: [])
    compiled.cache_clear()
    yield
    compiled.cache_clear()


@pytest.fixture
def threads(monkeypatch):
    """Sets the count of threads, among which the native CPU code shares any amount of work."""
    monkeypatch.setattr(native, "_WORK_TO_FORK", 1)
    monkeypatch.setattr(native, "_WORK_TO_MEET", 1)
    monkeypatch.setattr("rnnc.backends.cpu.bundle._WORK_PER_THREAD", 1)
    compiled.cache_clear()
    yield torch.set_num_threads
    torch.set_num_threads(1)
    compiled.cache_clear()


@pytest.fixture
def persistent(monkeypatch):
    """Programs really wait for each other in the interpreter. Gives the list of its launches, or else None."""
    if not is_interpreted() or find_spec("triton") is None:
        return None
    import concurrent_interpreter

    return concurrent_interpreter.install(monkeypatch)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def invoke(*arguments, status=0):
        with pytest.raises(SystemExit) as exit:
            main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        assert exit.value.code == status, printed
        return printed.err if status else printed.out

    return invoke
