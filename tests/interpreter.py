"""Spares Triton's interpreter work that changes no result, and that is most of the kernel tests' time."""

import os
from dataclasses import replace
from functools import cache
from importlib.util import find_spec


@cache
def speed_up():
    if os.environ.get("TRITON_INTERPRET") != "1" or find_spec("triton") is None:
        return
    from triton.language import core
    from triton.runtime import interpreter

    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)  # only its debug mode looks at those checks
    _patch_once_a_launch(interpreter.GridExecutor, interpreter.InterpretedFunction)
    _remember_types(core, interpreter)


def _patch_once_a_launch(executor, function_type):
    """The interpreter patches all of `triton.language` on each call of a helper."""
    patched, launch, call = set(), executor.__call__, function_type.__call__

    def fresh_launch(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    def quick_call(function, *arguments, **options):
        if function.fn.__module__ in patched:
            return function.rewrite()(*arguments, **options)
        patched.add(function.fn.__module__)
        return call(function, *arguments, **options)

    executor.__call__, function_type.__call__ = fresh_launch, quick_call


def _remember_types(core, interpreter):
    """It derives each value's type and shape anew, though both follow from a name."""
    init_block, init_tensor, to_numpy = core.block_type.__init__, core.tensor.__init__, interpreter._get_np_dtype
    blocks, tensors, dtypes = {}, {}, {}

    def block(self, element_ty, shape):
        key = element_ty.name, *(getattr(side, "value", side) for side in shape)
        if key not in blocks:
            init_block(self, element_ty, shape)
            blocks[key] = dict(vars(self))
        vars(self).update(blocks[key])

    def tensor(self, handle, type):
        if type.name not in tensors:
            init_tensor(self, handle, type)
            tensors[type.name] = vars(self) | {"handle": None}
        vars(self).update(tensors[type.name], handle=handle)

    def numpy_dtype(dtype):
        if dtype.name not in dtypes:
            dtypes[dtype.name] = to_numpy(dtype)
        return dtypes[dtype.name]

    core.block_type.__init__, core.tensor.__init__, interpreter._get_np_dtype = block, tensor, numpy_dtype
