"""The Gluon loop against float64. It has no interpreter, so without a GPU its PTX runs in the emulator."""

import pytest
import torch
from support import assert_matches_float64, is_interpreted, run_python
from test_plans import kernels

from rnnc.passes import plan_registers
from rnnc.passes.plan import TARGETS

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("no_bundles")]
pytest.importorskip("triton")
compiles = pytest.mark.skipif(is_interpreted(), reason="needs a GPU or the emulator")
TOLERANCES = {torch.float16: 3e-3, torch.bfloat16: 2e-2, torch.float32: 3e-3}
FORMS = {
    "alone": lambda plan: plan.parts == 1,
    "cluster": lambda plan: plan.cluster and not trades(plan),
    "global": lambda plan: plan.exchanges and not plan.cluster and not plan.wide and not trades(plan),
    "cluster shares": lambda plan: plan.cluster and trades(plan) == has_wide_operand(plan),
    "global shares": lambda plan: (
        plan.exchanges and not (plan.cluster or plan.wide) and trades(plan) == has_wide_operand(plan)
    ),
    "wide": lambda plan: plan.wide,
    "groups": lambda plan: plan.wide and trades(plan),
    "rounds": lambda plan: any(len(product.held) > 2 * product.polled > 0 for product in plan.products),
    "staged": lambda plan: any(product.staged for product in plan.products),
}
SMALL = [
    ("basic_lstm(37)", 3, 3, torch.float16, "alone"),
    ("gru(20, reset_after = true)", 2, 3, torch.float32, "alone"),
    ("layer_norm_lstm(24)", 2, 3, torch.float16, "alone"),
    ("slstm(144, heads = 3)", 1, 2, torch.bfloat16, "alone"),
    ("slstm(74, heads = 2)", 2, 2, torch.float16, "cluster"),
    ("slstm(100, heads = 2)", 9, 2, torch.float32, "global shares"),
    ("basic_lstm(70)", 5, 6, torch.bfloat16, "cluster"),  # 6 steps go round its ring
    ("bidirectional { gru(40) }", 1, 3, torch.float32, "cluster"),
    ("layer_norm_lstm(40)", 3, 2, torch.float16, "cluster"),
    ("gru(40)", 2, 9, torch.float16, "global"),  # and so do 9 here
    ("lstm(90, num_proj = 20, use_peepholes = true)", 2, 2, torch.float16, "global"),
    ("layer_norm_lstm(40)", 3, 2, torch.float32, "global"),
    ("basic_lstm(70)", 2, 7, torch.float32, "cluster shares"),  # 7 steps bring a tag back
    ("gru(90, reset_after = true)", 3, 3, torch.float16, "cluster shares"),
    ("basic_lstm(70)", 2, 7, torch.float16, "global shares"),
    ("gru(70, reset_after = true)", 40, 2, torch.bfloat16, "wide"),
    ("basic_lstm(50)", 9, 2, torch.float32, "groups"),
    ("basic_lstm(200)", 3, 2, torch.float16, "staged"),
    ("basic_lstm(200)", 17, 2, torch.float32, "rounds"),
]
LARGE = [
    *((f"basic_lstm({h})", b, 40, torch.float16, "cluster") for b, h in [(64, 256), (20, 300), (200, 512)]),
    *((f"basic_lstm({h})", b, 40, torch.float16, "global") for b, h in [(64, 256), (20, 650), (16, 1024)]),
    *((f"basic_lstm({h})", b, 40, torch.float32, "wide") for b, h in [(100, 300), (20, 650), (3, 1024)]),
    *((f"basic_lstm({h})", b, 40, torch.float32, "cluster shares") for b, h in [(64, 256), (20, 200)]),
    *((f"basic_lstm({h})", b, 40, torch.bfloat16, "global shares") for b, h in [(32, 512), (20, 650)]),
    *(("slstm(1024, heads = 4)", 32, 9, torch.float16, form) for form in ("cluster", "global", "wide")),
    ("basic_lstm(2048)", 40, 9, torch.bfloat16, "groups"),
    ("gru(512, reset_after = true)", 32, 40, torch.float32, "staged"),
    *(("lstm(512, num_proj = 256)", 32, 40, torch.bfloat16, form) for form in ("global", "groups")),
    *(("layer_norm_lstm(256)", 32, 3, torch.bfloat16, form) for form in ("cluster", "global", "wide")),
]


def trades(plan):
    return any(product.group > 1 for product in plan.products)


def has_wide_operand(plan):
    """As in backward, where a product takes all the gates and gives one."""
    return plan.products[0].gates == 1


def only_plans_of(form, monkeypatch):
    """The cheapest plans of a form that run all heads apart, and the smallest rings."""
    ranked_plans = plan_registers.ranked_plans

    def of_the_form(loops, batch, device, size):
        if form not in ("alone", "global", "global shares") and device.capability != 90:
            pytest.skip("needs Hopper")
        ranked = (
            plans for plans in ranked_plans(loops, batch, device, size) if plans[0].heads == max(loops[0].by_heads)
        )
        return [next(plans for plans in ranked if all(map(FORMS[form], plans)))]

    monkeypatch.setattr(plan_registers, "ranked_plans", of_the_form)
    monkeypatch.setattr(plan_registers, "_RING_BYTES", 0)


def check(body, batch, length, dtype, form, backend, monkeypatch):
    only_plans_of(form, monkeypatch)
    model = backend.compile(f"input 3 {body}").to(dtype)
    model.backend, model.precision = "gluon", "auto"
    explanation = assert_matches_float64(model, batch, length, TOLERANCES[dtype])
    assert "in registers" in explanation and "plain Triton" not in explanation


@compiles
@pytest.mark.parametrize("body, batch, length, dtype, form", SMALL)
def test_small_cells(body, batch, length, dtype, form, triton_backend, tight_device, monkeypatch):
    tight_device(227 * 1024, processors=12)
    monkeypatch.setattr(plan_registers, "_POLL_BYTES", 8 * 1024)
    check(body, batch, length, dtype, form, triton_backend, monkeypatch)


@compiles
@pytest.mark.parametrize("body, batch, length, dtype, form", LARGE)
def test_real_sizes(body, batch, length, dtype, form, triton_backend, tight_device, monkeypatch):
    check(body, batch, length, dtype, form, triton_backend, monkeypatch)


@compiles
@pytest.mark.parametrize(
    "body, batch, dtype, target",
    [
        ("basic_lstm(512)", 32, "float16", "cuda:90"),
        ("basic_lstm(1070)", 30, "bfloat16", "cuda:90"),
        ("gru(201, reset_after = true)", 90, "float32", "cuda:86"),
    ],
)
def test_kernels_fit_their_gpu(body, batch, dtype, target):
    from rnnc.backends.triton.build import build

    for kernel in kernels(body, batch, dtype, target, gluon=True, training=True):
        binary = build(kernel, TARGETS[target])
        assert kernel.is_gluon and binary.spilled_bytes <= 32 and binary.shared_bytes <= TARGETS[target].shared_bytes


@compiles
@pytest.mark.parametrize("name", ["triton", "gluon"])
@torch.no_grad()
def test_tensors_may_start_anywhere(name, triton_backend):
    model, x = (
        triton_backend.compile("input 3 gru(64, reset_after = true)").half(),
        triton_backend.randn(2, 2, 3).half(),
    )
    model.backend, memory = name, triton_backend.randn(129).half()
    for state in (memory[:128].view(2, 64), memory[1:].view(2, 64)):
        assert torch.equal(model(x, initial_state=state)[0], model(x, initial_state=state.clone())[0])


@compiles
@pytest.mark.parametrize(
    "failure",
    [
        "Triton Error [CUDA]: a kernel launch error has occurred due to cluster misconfiguration",
        "PassManager::run failed",
    ],
)
def test_a_refused_kernel_leads_to_the_plain_loop(failure, triton_backend, tight_device, monkeypatch):
    from rnnc.backends.triton import run

    launch, tried = run._Planned._launch, []

    def refuse(planned, *arguments):
        tried.append((planned.kernel.is_gluon, planned.persistent))
        if planned.kernel.peers:
            raise RuntimeError(failure)
        launch(planned, *arguments)

    monkeypatch.setattr(run._Planned, "_launch", refuse)
    only_plans_of("cluster", monkeypatch)
    model = triton_backend.compile("input 3 basic_rnn(40)").half()
    model.backend = "gluon"
    assert_matches_float64(model, 2, 3, TOLERANCES[torch.float16])
    assert tried == [(True, True), (False, True)] * 2


@compiles
def test_exact_products_are_left_to_the_plain_loop(triton_backend):
    model = triton_backend.compile("input 3 basic_rnn(9)")
    model.backend = "gluon"
    assert "in plain Triton" in assert_matches_float64(model, 2, 3, 1e-5)


@compiles
@pytest.mark.parametrize(
    "name, dtype", [("triton", torch.bfloat16), ("gluon", torch.bfloat16), ("gluon", torch.float32)]
)
@torch.no_grad()
def test_nan_never_hangs_a_kernel_that_waits(name, dtype, triton_backend, tight_device):
    tight_device(64 * 1024, processors=12)
    model, x = triton_backend.compile("input 8 basic_rnn(260)").to(dtype), triton_backend.randn(4, 3, 8).to(dtype)
    model.backend, model.precision, state = name, "auto", model.zero_state(4)
    state.view(torch.int16)[1] = -1  # the NaN that looks like a place not yet written
    x[2, 1] = torch.nan
    assert "exchange once" in model.explain(x)
    assert model(x, initial_state=state)[0].isnan().flatten(1).any(1).tolist() == [False, True, True, False]


@pytest.mark.skipif(not is_interpreted(), reason="the tests above have run")
@pytest.mark.parametrize("tests", ["small_cells", "not small_cells and not real_sizes"])
def test_in_the_emulator(tests):
    options = ["-q", "-p", "no:cacheprovider", "-k", tests]
    assert " passed" in run_python("-m", "pytest", __file__, *options, env={"RNNC_EMULATE": "cuda:90"})
