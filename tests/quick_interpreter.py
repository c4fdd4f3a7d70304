"""Spares Triton's interpreter jobs that take most of its time and change no result."""

from dataclasses import replace
from functools import cache
from operator import index

import triton.language as tl
from triton.runtime import interpreter


def install():
    builder, execute = interpreter.interpreter_builder, interpreter.GridExecutor.__call__
    # It works out whether each integer op overflows, and then only reports that in debug mode, which it is never in.
    builder.options = replace(builder.options, sanitize_overflow=False)
    # It patches the language anew at every call of a helper, although the patches last until the launch ends.
    interpreter._patch_lang = patch_once = cache(interpreter._patch_lang)

    def launch(executor, *args, **kwargs):
        patch_once.cache_clear()
        return execute(executor, *args, **kwargs)

    interpreter.GridExecutor.__call__ = launch
    _describe_types_once()


def _describe_types_once():
    """Every op works out its result's type, shape and NumPy dtype anew. A type's name settles all three."""
    new_block, new_tensor, numpy_dtype = tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype
    blocks, tensors, dtypes = {}, {}, {}

    def block(self, element_ty, shape):
        key = element_ty.name, *map(index, shape)
        if key not in blocks:
            new_block(self, element_ty, shape)
            blocks[key] = vars(self).copy()
        vars(self).update(blocks[key])

    def tensor(self, handle, type):
        if type.name not in tensors:
            new_tensor(self, None, type)
            tensors[type.name] = vars(self).copy()
        vars(self).update(tensors[type.name], handle=handle)

    def dtype(type):
        if type.name not in dtypes:
            dtypes[type.name] = numpy_dtype(type)
        return dtypes[type.name]

    tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype = block, tensor, dtype
