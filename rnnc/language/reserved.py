"""Names that weights and labels cannot take, because they become attributes of a torch.nn.Module."""

from rnnc.language import syntax
from rnnc.language.diagnostics import mistake

MODULE_ATTRIBUTES = frozenset(
    """
    T_destination add_module apply bfloat16 buffers call_super_init children compile cpu cuda double dump_patches eval
    extra_repr float forward get_buffer get_extra_state get_parameter get_submodule half ipu load_state_dict modules
    mtia named_buffers named_children named_modules named_parameters parameters parametrizations register_backward_hook
    register_buffer register_forward_hook register_forward_pre_hook register_full_backward_hook
    register_full_backward_pre_hook register_load_state_dict_post_hook register_load_state_dict_pre_hook register_module
    register_parameter register_state_dict_post_hook register_state_dict_pre_hook requires_grad_ set_extra_state
    set_submodule share_memory state_dict to to_empty train training type xpu zero_grad
    """.split()  # noqa: SIM905
)
MODEL_ATTRIBUTES = frozenset(
    {"backend", "explain", "freeze", "layers", "output_size", "precision", "save", "state_size", "step", "zero_state"}
)
LOAD_KEYWORDS = frozenset({"model", "backend", "precision"})
"""Keywords of `rnnc.load`, which a model's options would be confused with."""


def check_attribute(name: syntax.Name, also: frozenset[str] = frozenset()) -> None:
    for part in name.text.split("."):
        if part in MODULE_ATTRIBUTES or part in also or part.startswith("_") or part.endswith("'"):
            help = "choose a name that torch.nn.Module does not use, with no `_` in front and no `'`"
            raise mistake("reserved-name", f"weights cannot be stored under the name `{part}`", name.span, help)
