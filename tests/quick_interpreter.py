"""Spares Triton's interpreter two jobs that take half of its time and change no result."""

from dataclasses import replace
from functools import cache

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
